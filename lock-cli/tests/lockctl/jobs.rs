//! `run --once`, `cron`, `runs`, `run --token`, and two URLs.

use super::*;

fn runs(url: &str, name: &str) -> Vec<Value> {
    serde_json::from_str(&output_of(&mut lockctl(url, &format!("runs {name} --json"), ""))).unwrap()
}

/// Of each run, the attempt, the outcome and the status.
fn outcomes(url: &str, name: &str) -> Vec<String> {
    let outcome = |run: &Value| format!("{} {} {}", run["attempt"], run["outcome"], run["status"]);
    runs(url, name).iter().map(|run| outcome(run).replace('"', "")).collect()
}

fn cron(url: &str, flags: &str, schedule: &str, script: &str) -> Command {
    let mut command = lockctl(url, format!("cron {flags}").trim(), "");
    command.args([schedule, "job", "sh", "-c", script]);
    command
}

#[test]
fn key_runs_once_and_every_caller_exits_as_that_run_did() {
    kit(Backend::Redis).run(async |kit| {
        let (url, client) = (kit.url(""), kit.client("").await);
        let once = |flags: &str, script| lockctl(&url, &format!("run {flags} a"), script);
        assert_eq!(outcome(&mut lockctl(&url, "run --once v1 a /no/such/command", "")).0, 127);
        let mut first =
            Process::converse(&mut once("--once v1", "echo ran $LOCK_ATTEMPT; read _; exit 7"));
        assert_eq!(first.expect("ran"), "1");
        assert_eq!(outcome(&mut once("-n --once v1", "echo again")), (75, String::new()));
        assert_eq!(outcomes(&url, "a"), ["1 running null"]);
        let mut second = Process::converse(&mut once("--once v1", "exit 9"));
        shows(&client, "a", Some(1), 1).await;
        first.say("");
        assert_eq!((exit_code(&mut first).await, exit_code(&mut second).await), (7, 7));
        let (code, said) = outcome(&mut once("-n --once v1", "exit 9"));
        assert!(
            code == 7 && said.contains("\"failed\"") && said.contains("--retries 1"),
            "{code} {said}"
        );

        assert_eq!(outcome(&mut once("--once v1 --retries 2", "kill -9 $$")).0, 137);
        assert_eq!(
            outcome(&mut once("--once v1 --retries 2", "echo $LOCK_ATTEMPT")),
            (0, "3\n".into())
        );
        assert_eq!(outcome(&mut once("--once v1 --retries 9", "exit 9")), (0, String::new()));
        assert_eq!(outcomes(&url, "a"), ["1 failed 7", "2 interrupted 137", "3 succeeded 0"]);
        let table = output_of(&mut lockctl(&url, "runs a", ""));
        assert!(table.starts_with("KEY") && table.lines().count() == 4, "{table}");
        assert_eq!(outcome(&mut lockctl(&url, "list --json", "")), (0, "[]\n".into()));
    });
}

#[test]
fn run_whose_lockctl_is_killed_is_interrupted() {
    kit(Backend::Postgres).run(async |kit| {
        let url = kit.url("");
        let dying = Process::converse(&mut lockctl(
            &kit.url("ttl=5s"),
            "run --once v1 a",
            "echo ran; sleep 600",
        ));
        dying.expect("ran");
        dying.signal(Signal::SIGKILL);
        let (code, said) = outcome(&mut lockctl(&url, "run --once v1 a", "true"));
        assert!(code == 76 && said.contains("interrupted"), "{code} {said}");
        eventually("it shows", async || outcomes(&url, "a") == ["1 interrupted null"]).await;
    });
}

#[test]
fn cron_runs_each_time_once_skips_during_a_run_and_ends_on_term() {
    kit(Backend::Redis).run(async |kit| {
        let (url, folder) = (kit.url(""), TempDir::new().unwrap());
        let (log, hang) = (folder.path().join("log"), folder.path().join("hang"));
        let script = format!(
            "trap 'exit 3' TERM; echo $LOCK_TIME $LOCK_ATTEMPT >> {log:?}; while [ -e {hang:?} ]; do sleep 0.1; done"
        );
        let mut replicas = [(); 3].map(|()| Process::converse(&mut cron(&url, "", "@every 1s", &script)));
        let count = |outcome: &str| outcomes(&url, "job").iter().filter(|own| *own == outcome).count();
        eventually("three times have run", async || count("1 succeeded 0") >= 3).await;
        fs::write(&hang, "").unwrap();
        let skipped = count("1 skipped null");
        eventually("two are skipped", async || count("1 skipped null") >= skipped + 2).await;
        replicas.iter().for_each(|replica| replica.signal(Signal::SIGTERM));
        for replica in &mut replicas {
            assert_eq!(exit_code(replica).await, 0);
        }
        assert!(count("1 failed 3") >= 1, "{:?}", outcomes(&url, "job"));
        let (log, runs) = (fs::read_to_string(log).unwrap(), runs(&url, "job"));
        for line in log.lines() {
            assert_eq!(log.matches(line).count(), 1, "{log}");
            assert!(runs.iter().any(|run| line.strip_suffix(" 1") == run["key"].as_str()), "{line}");
        }
    });
}

#[test]
fn cron_rides_out_an_outage_and_another_replica_takes_over_from_a_dead_one() {
    kit(Backend::Redis).run(async |kit| {
        let (far, proxy) = kit.proxied();
        let log = NamedTempFile::new().unwrap();
        // Only the first run of all hangs.
        let script = format!(
            "[ -s {0:?} ] || hang=600; echo $LOCK_ATTEMPT $LOCK_TIME $PPID >> {0:?}; sleep ${{hang:-0}}",
            log.path()
        );
        proxy.cut();
        let start = || cron(&far.url("ttl=5s"), "--retries 1", "* * * * * *", &script);
        let replicas = [(); 2].map(|()| Process::converse(&mut start()));
        eventually("they have tried several times", async || proxy.connections() > 8).await;
        proxy.heal();
        let lines = || fs::read_to_string(&log).unwrap();
        eventually("a run starts", async || lines().ends_with('\n')).await;
        let first = lines();
        let [_, time, supervisor] = first.split_whitespace().take(3).collect::<Vec<_>>()[..] else { panic!() };
        let stat = fs::read_to_string(format!("/proc/{supervisor}/stat")).unwrap();
        let runner = stat.rsplit(") ").next().unwrap().split(' ').nth(1).unwrap();
        replicas.iter().find(|replica| replica.id().to_string() == runner).unwrap().signal(Signal::SIGKILL);
        eventually("the other takes over", async || lines().contains(&format!("2 {time} "))).await;
    });
}

#[test]
fn cron_says_that_it_has_missed_a_time() {
    kit(Backend::Redis).run(async |kit| {
        let ((far, proxy), log) = (kit.proxied(), NamedTempFile::new().unwrap());
        let mut command = cron(&far.url(""), "", "@every 1s", "echo ran");
        let replica = Process::converse(command.stderr(log.reopen().unwrap()));
        replica.expect("ran");
        proxy.cut();
        let said =
            async || fs::read_to_string(&log).unwrap().contains("missed a scheduled time; job");
        eventually("it says so", said).await;
    });
}

#[test]
fn bad_schedule_or_mixed_flags_are_refused_before_connecting() {
    let port = Port::reserve();
    let url = format!("redis://{}", port.address());
    for (schedule, cause) in [("0 2 * *", "found 4"), ("CRON_TZ=Mars 0 2 * * *", "no time zone")] {
        let (code, said) = outcome(&mut cron(&url, "", schedule, "true"));
        assert!(code == 2 && said.contains(cause), "{code} {said}");
    }
    for flags in
        ["--retries 1", "--once k -s", "--once k --keep-for 1h", "--token 5 --once k", "--once k\r"]
    {
        assert_eq!(outcome(&mut lockctl(&url, &format!("run {flags} a"), "true")).0, 2, "{flags}");
    }
}

#[test]
fn step_runs_under_a_kept_hold_and_ends_with_it() {
    kit(Backend::Redis).run(async |kit| {
        let url = kit.url("");
        let acquire = |keep: &str| {
            output_of(&mut lockctl(&url, &format!("acquire a --keep-for {keep} --note deploy"), ""))
        };
        let token = acquire("1h");
        let step =
            |token: &str, script| lockctl(&url, &format!("run --token {} a", token.trim()), script);
        assert_eq!(
            outcome(&mut step(&token, "echo $LOCK_TOKEN; exit 4")),
            (4, format!("{}\n", token.trim()))
        );
        assert_eq!(outcome(&mut step("256", "true")).0, 76);

        let mut running = Process::converse(&mut step(&token, STUBBORN));
        let pids = running.expect("pids");
        let status: Value =
            serde_json::from_str(&output_of(&mut lockctl(&url, "status a --json", ""))).unwrap();
        assert!(
            status["holders"][0]["kept_until"].is_string()
                && status["holders"][0]["present"] == false
        );
        let next =
            Process::converse(&mut lockctl(&url, "run --note next a", "echo granted; read _"));
        shows(&kit.client("").await, "a", Some(1), 1).await;
        let table = output_of(&mut lockctl(&url, "status a", ""));
        assert!(
            table.contains("process gone") && table.contains("WAITER") && table.contains("next"),
            "{table}"
        );
        let _release = Process::converse(&mut lockctl(
            &url,
            &format!("release a --token {}", token.trim()),
            "",
        ));
        next.expect("granted");
        assert!(are_dead(&pids));
        next.say("");
        assert_eq!(exit_code(&mut running).await, 76);

        // This keep runs out, perhaps before the command has started.
        let mut running = Process::converse(&mut step(&acquire("8s"), "sleep 600"));
        drop(soon(kit.client("").await.lock("a")).await.unwrap());
        assert_eq!(exit_code(&mut running).await, 76);
    });
}

#[test]
fn forced_release_by_a_program_ends_a_step_before_it_frees_the_name() {
    kit(Backend::Redis).run(async |kit| {
        let (url, client) = (kit.url(""), kit.client("").await);
        let token = output_of(&mut lockctl(&url, "acquire a --keep-for 1h", ""));
        let words = format!("run --token {} a", token.trim());
        let mut running = Process::converse(&mut lockctl(&url, &words, STUBBORN));
        let pids = running.expect("pids");
        assert!(client.force_release("a", token.trim().parse().unwrap()).await.unwrap());
        assert!(are_dead(&pids));
        assert_eq!(exit_code(&mut running).await, 76);
    });
}

#[test]
fn two_urls_exclude_each_neighbour_and_carry_runs_over() {
    let kits = [Backend::Redis, Backend::Postgres].map(kit);
    let [old, new] = kits.each_ref().map(|kit| kit.url(""));
    let script = "echo tokens $LOCK_TOKEN $LOCK_NEXT_TOKEN; read _";
    let mut middle =
        Process::converse(&mut lockctl(&format!("{old} {new}"), "run --once v1 a", script));
    let tokens = middle.expect("tokens");
    for (url, token) in [&old, &new].into_iter().zip(tokens.split(' ')) {
        assert_eq!(outcome(&mut lockctl(url, "run -n a", "true")).0, 75);
        assert!(output_of(&mut lockctl(url, "status a", "")).contains(token));
    }
    middle.say("");
    let both = format!("{old} {new}");
    let token = output_of(&mut lockctl(&both, "acquire b --keep-for 1h", ""));
    let step = |token: &str| {
        output_of(&mut lockctl(
            &both,
            &format!("run --token {} b", token.trim()),
            "echo $LOCK_NEXT_TOKEN",
        ))
    };
    let next_token = step(&token);
    assert_eq!(step(&next_token), next_token);
    assert_eq!(
        outcome(&mut lockctl(&both, &format!("release b --token {}", next_token.trim()), "")).0,
        0
    );
    assert_eq!(outcome(&mut lockctl(&both, "run -n b", "true")).0, 0);
    kit(Backend::Redis).run(async |_| assert_eq!(exit_code(&mut middle).await, 0));
    assert_eq!(outcome(&mut lockctl(&new, "run --once v1 a", "exit 9")), (0, String::new()));
}
