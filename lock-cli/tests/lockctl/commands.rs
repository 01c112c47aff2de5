//! What each command does.

use super::*;

async fn command_gets_its_streams_its_token_and_its_exit_status(kit: &Kit) {
    let url = kit.url("");
    let mut echo = Process::converse(&mut lockctl(
        &url,
        "run $HOME;a",
        "read line; echo got $line $LOCK_NAME $LOCK_TOKEN; read _; exit 7",
    ));
    echo.say("input");
    let got = echo.expect("got");
    let token =
        kit.client("").await.inspect("$HOME;a").await.unwrap().holders()[0].token().unwrap();
    assert_eq!(got, format!("input $HOME;a {token}"));
    echo.say("");
    assert_eq!(exit_code(&mut echo).await, 7);
    assert_eq!(outcome(&mut lockctl(&url, "run a -- echo $HOME *", "")), (0, "$HOME *\n".into()));
    assert_eq!(outcome(&mut lockctl(&url, "run a", "kill -9 $$")), (137, String::new()));
    assert_eq!(outcome(&mut lockctl(&url, "run a -- /no/such/command", "")).0, 127);
    assert_eq!(outcome(&mut lockctl(&url, "run a -- /", "")).0, 126);
    let careless = ["--ignore-signal=CHLD", LOCKCTL, "run", "a", "--", "sh", "-c", "exit 7"];
    assert_eq!(
        outcome(Command::new("env").args(careless).env("LOCK_URL", &url)),
        (7, String::new())
    );
    assert_eq!(outcome(&mut lockctl(&url, "list --json", "")), (0, "[]\n".into()));
}

async fn flags_mean_what_they_do_in_flock(kit: &Kit) {
    let (url, client) = (kit.url(""), kit.client("").await);
    let _reader = client.lock_shared("a").await.unwrap();
    for (flags, code) in [
        ("-n", 75),
        ("-w 0", 75),
        ("-n -E 0", 0),
        ("-ns", 9),
        ("-n --permits 1", 75),
        ("-n --permits 2", 9),
    ] {
        assert_eq!(
            outcome(&mut lockctl(&url, &format!("run {flags} a"), "exit 9")),
            (code, String::new()),
            "{flags}"
        );
    }
    // A server that takes 400 ms to confirm the withdrawal counts as unavailable.
    let start = Instant::now();
    let (code, said) = outcome(&mut lockctl(&url, "run -w 0.2 a", "exit 9"));
    assert!(
        code == 75 && said.contains("gave up") || code == 69 && said.contains("in time"),
        "{code} {said}"
    );
    assert!(start.elapsed() >= Duration::from_millis(200));

    let start = Instant::now();
    let mut cron = Process::converse(&mut lockctl(&url, "run --min-hold 1500ms b", "echo ran"));
    cron.expect("ran");
    drop(soon(client.lock("b")).await.unwrap());
    assert!(start.elapsed() >= Duration::from_millis(1500));
    assert_eq!(exit_code(&mut cron).await, 0);
}

async fn signals_reach_the_command_or_end_the_wait(kit: &Kit) {
    let (url, client) = (kit.url(""), kit.client("").await);
    let script =
        "trap 'echo usr1' USR1; trap 'exit 3' TERM; echo ready; while :; do sleep 1 & wait; done";
    let mut holder = Process::converse(&mut lockctl(&url, "run a", script));
    holder.expect("ready");
    let mut waiter = Process::converse(&mut lockctl(&url, "run a", "true"));
    shows(&client, "a", Some(1), 1).await;
    let signalled = Instant::now();
    waiter.signal(Signal::SIGTERM);
    assert_eq!(exit_code(&mut waiter).await, 143);
    // It gives the server a second to confirm the withdrawal.
    let gave_up = signalled.elapsed() >= Duration::from_secs(1);
    assert!(gave_up || client.inspect("a").await.unwrap().waiting() == 0);
    holder.signal(Signal::SIGUSR1);
    holder.expect("usr1");
    holder.signal(Signal::SIGTERM);
    assert_eq!(exit_code(&mut holder).await, 3);

    // The command dies of TERM, and its child, which ignores that, must not outlast the lock.
    let mut holder = Process::converse(&mut lockctl(
        &url,
        "run a",
        "sh -c \"trap '' TERM; echo pids \\$$; exec sleep 600\"; true",
    ));
    let pids = holder.expect("pids");
    holder.signal(Signal::SIGTERM);
    assert_eq!(exit_code(&mut holder).await, 143);
    eventually("the child is dead", async || are_dead(&pids)).await;
}

/// Cuts a holder off, stops it or kills it. `then` gets the lock's name and the command's process ids.
async fn lose_the_lock_in_each_way(kit: &Kit, ttl: &str, then: impl AsyncFn(&str, &str)) {
    let lose = async |(name, signal, code): (&str, Option<Signal>, i32)| {
        let (far, proxy) = kit.proxied();
        let mut command = lockctl(&far.url(ttl), &format!("run {name}"), STUBBORN);
        let mut holder = Process::converse(command.stderr(Stdio::null()));
        let pids = holder.expect("pids");
        signal.map_or_else(|| proxy.freeze(), |signal| holder.signal(signal));
        then(name, &pids).await;
        holder.signal(Signal::SIGCONT);
        assert_eq!(exit_code(&mut holder).await, code, "{name}");
    };
    tokio::join!(
        lose(("cut-off", None, 76)),
        lose(("stopped", Some(Signal::SIGSTOP), 76)),
        lose(("killed", Some(Signal::SIGKILL), 137)),
    );
}

#[test]
fn group_is_ended_when_lockctl_is_cut_off_stopped_or_killed() {
    kit(Backend::Redis).run(async |kit| {
        let group_ends = async |_: &str, pids: &str| {
            eventually("the group is dead", async || are_dead(pids)).await;
        };
        lose_the_lock_in_each_way(kit, "", group_ends).await;
    });
}

/// The group has a tenth of the TTL to die.
async fn group_is_dead_before_the_next_grant(kit: &Kit) {
    let client = kit.client("").await;
    let take_over = async |name: &str, pids: &str| {
        let _next = soon(client.lock(name)).await.unwrap();
        assert!(are_dead(pids), "{name}");
    };
    lose_the_lock_in_each_way(kit, "ttl=60s", take_over).await;
}

async fn status_shows_the_holder_and_release_ends_it(kit: &Kit) {
    // The trap has the longest grace that there is.
    let (url, name) = (kit.url("ttl=50s"), "a\x1b[2J\u{9b}");
    let script = "trap 'echo term' TERM; echo pids $$; while :; do sleep 1 & wait; done";
    let mut holder = Process::converse(
        lockctl(&url, &format!("run --note x\ny\u{202e} {name}"), script).stderr(Stdio::null()),
    );
    let pids = holder.expect("pids");
    let printed = ["status NAME --json", "list a --json", "status NAME", "list"]
        .map(|words| output_of(&mut lockctl(&url, &words.replace("NAME", name), "")));
    assert!(!printed.concat().contains(['\x1b', '\u{9b}', '\u{202e}']));
    let [status, list] =
        [0, 1].map(|index| serde_json::from_str::<Value>(&printed[index]).unwrap());
    assert_eq!(
        (&status["name"], &status["holders"][0]["note"], &list),
        (&json!(name), &json!("x\ny\u{202e}"), &json!([status]))
    );
    let token = status["holders"][0]["token"].as_str().unwrap();
    // The age may have moved on between the two.
    let without_age = |table: &str| {
        let is_age = |word: &&str| word.strip_suffix('s').is_some_and(|n| n.parse::<u8>().is_ok());
        table.split_whitespace().filter(|word| !is_age(word)).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(without_age(&printed[2]), without_age(&printed[3]));
    assert_eq!(
        printed[2].split_whitespace().count(),
        without_age(&printed[2]).split(' ').count() + 1
    );
    assert!(printed[2].lines().count() == 2 && printed[2].contains(token));

    assert_eq!(outcome(&mut lockctl(&url, &format!("release {name} --token 1"), "")).0, 1);
    assert_eq!(outcome(&mut lockctl(&url, &format!("release {name} --token {token}"), "")).0, 0);
    holder.expect("term");
    assert_eq!(exit_code(&mut holder).await, 76);
    eventually("the command is dead", async || are_dead(&pids)).await;
    let report = output_of(&mut lockctl(&url, "doctor", ""));
    assert!(report.contains("median") && report.contains("granted TTL       50s"), "{report}");
}

async fn shell_buyers_sell_exactly_what_they_count(kit: &Kit) {
    let stock = NamedTempFile::new().unwrap();
    fs::write(&stock, "10000").unwrap();
    let sale = r#"seq 101 | xargs -P 20 -I % "$0" run stock -- sh -c 'n=$(cat "$STOCK"); echo $((n - 1)) > "$STOCK"'"#;
    output_of(
        Command::new("sh")
            .args(["-c", sale, LOCKCTL])
            .env("LOCK_URL", kit.url(""))
            .env("STOCK", stock.path()),
    );
    assert_eq!(fs::read_to_string(&stock).unwrap(), "9899\n");
}

async fn pipeline_locks_in_one_step_and_unlocks_in_another(kit: &Kit) {
    let url = kit.url("");
    let run = |words: &str| outcome(&mut lockctl(&url, words, ""));
    let mut watch = Process::converse(&mut lockctl(&url, "watch deploy", ""));
    watch.expect("free");
    let (code, token) = run("acquire deploy --keep-for 10m --note v2");
    let token = token.strip_suffix('\n').unwrap();
    assert!(code == 0 && token.parse::<u64>().is_ok(), "{token}");
    assert!(watch.expect("held by").ends_with(&format!("(exclusive, token {token}, v2)")));
    assert_eq!(run("acquire -n -E 9 deploy --keep-for 1s"), (9, String::new()));
    assert_eq!(run(&format!("extend deploy --token {token} --keep-for 20m")), (0, String::new()));
    assert_eq!(run(&format!("release deploy --token {token}")).0, 0);
    watch.expect("free");
    assert_eq!(run(&format!("extend deploy --token {token} --keep-for 20m")).0, 1);
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    assert_eq!(outcome(lockctl(&url, "acquire deploy --keep-for 10m", "").stdout(full)).0, 70);
    assert_eq!(run("run -n deploy -- true").0, 0);
    let (code, said) = run("acquire deploy --keep-for 500years");
    assert!(code == 2 && said.contains("366 days"), "{said}");

    assert_eq!(run("run -n --keep-for 10m nightly -- echo ran"), (0, "ran\n".into()));
    assert_eq!(run("run -n --keep-for 10m nightly -- echo ran"), (75, String::new()));
    watch = Process::converse(&mut lockctl(&url, "watch nightly --json", ""));
    assert!(watch.expect("since").starts_with("\":\"20"));
}

async fn max_hold_ends_a_hung_job_and_frees_the_lock(kit: &Kit) {
    let url = kit.url("");
    // The output ends only once the command and its child have.
    let (code, said) = outcome(&mut lockctl(&url, "run --max-hold 1s a", STUBBORN));
    assert!(code == 124 && said.contains("so the command was ended"), "{code} {said}");
    assert_eq!(outcome(&mut lockctl(&url, "run -n --max-hold 1m a", "exit 7")), (7, String::new()));
}

async fn run_waits_for_a_server_that_is_still_starting(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    proxy.cut();
    for (settings, flags) in [
        ("request_timeout=60s", "-n a"),
        ("request_timeout=60s", "-w 0.2 a"),
        ("request_timeout=200ms", "a"),
    ] {
        assert_eq!(
            outcome(&mut lockctl(&far.url(settings), &format!("run {flags}"), "echo ran")).0,
            69
        );
    }
    for (settings, flags) in [("request_timeout=60s", "a"), ("request_timeout=1s", "-w 60 a")] {
        proxy.cut();
        let before = proxy.connections();
        let mut early = Process::converse(&mut lockctl(
            &far.url(settings),
            &format!("run {flags}"),
            "echo ran",
        ));
        eventually("it has tried several times", async || proxy.connections() > before + 4).await;
        proxy.heal();
        early.expect("ran");
        assert_eq!(exit_code(&mut early).await, 0);
    }
}

macro_rules! on {
    ($backends:expr => $($test:ident)*) => {$(
        #[test]
        fn $test() {
            std::thread::scope(|scope| {
                for backend in $backends {
                    let named = std::thread::Builder::new().name(format!("{} on {backend:?}", stringify!($test)));
                    named.spawn_scoped(scope, move || crate::kit(backend).run(super::$test)).unwrap();
                }
            });
        }
    )*};
}

macro_rules! every_command_on {
    ($backends:expr) => {
        on! { $backends =>
            command_gets_its_streams_its_token_and_its_exit_status
            flags_mean_what_they_do_in_flock
            signals_reach_the_command_or_end_the_wait
            status_shows_the_holder_and_release_ends_it
            shell_buyers_sell_exactly_what_they_count
            pipeline_locks_in_one_step_and_unlocks_in_another
            max_hold_ends_a_hung_job_and_frees_the_lock
            run_waits_for_a_server_that_is_still_starting
        }
    };
}

mod redis {
    every_command_on!([crate::Backend::Redis]);
}

mod long {
    use crate::Backend::{Etcd, Redis, ZooKeeper};

    every_command_on!([ZooKeeper, Etcd]);
    on! { [Redis, ZooKeeper, Etcd] => group_is_dead_before_the_next_grant }
}
