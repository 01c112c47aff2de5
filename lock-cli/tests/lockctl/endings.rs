//! What `run` says when a command or its lock ends early.

use super::*;

/// `lockctl run`, with what it and its supervisor say on stderr kept in a file.
struct Run {
    process: Process,
    stderr: NamedTempFile,
}

impl Run {
    fn start(command: &mut Command) -> Self {
        let stderr = NamedTempFile::new().unwrap();
        Self { process: Process::converse(command.stderr(stderr.reopen().unwrap())), stderr }
    }

    fn said(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    async fn says(&self, words: &str) {
        eventually(&format!("lockctl says {words:?}"), async || self.said().contains(words)).await;
    }

    async fn outcome(&mut self) -> (i32, String) {
        (exit_code(&mut self.process).await, self.said())
    }
}

/// A run whose script starts `$PRIVILEGED`: a `sleep` that `lockctl` may not signal.
struct PrivilegedRun {
    run: Run,
    pid: String,
    _folder: TempDir,
}

impl PrivilegedRun {
    const AS_COMMAND: &str = "echo pid $$; exec \"$PRIVILEGED\" 600";
    const AS_CHILD: &str = "\"$PRIVILEGED\" 600 & echo pid $!; wait";

    async fn start(url: &str, script: &str) -> Self {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let [shim, program] = ["shim.so", "privileged"].map(|name| folder.path().join(name));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c/deny_signals.c");
        output_of(Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&shim));
        symlink("/bin/sleep", &program).unwrap();
        let run = Run::start(
            lockctl(url, "run a", script).env("LD_PRELOAD", shim).env("PRIVILEGED", program),
        );
        let pid = run.process.expect("pid");
        eventually("the program runs", async || {
            fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "privileged\n"
        })
        .await;
        Self { run, pid, _folder: folder }
    }

    fn assert_reported_as_running(&self) {
        let said = self.run.said();
        assert!(!are_dead(&self.pid));
        assert!(said.contains(&format!("process {} is still running", self.pid)), "{said}");
        assert!(said.contains("may not signal") && !said.contains("was ended"), "{said}");
    }
}

impl Drop for PrivilegedRun {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.pid.parse().unwrap()), Signal::SIGKILL);
    }
}

async fn revoke(kit: &Kit, name: &str) {
    let client = kit.client("").await;
    let token = client.inspect(name).await.unwrap().holders()[0].token().unwrap();
    assert!(client.force_release(name, token).await.unwrap());
}

#[test]
fn loss_says_that_the_command_was_ended_if_it_was() {
    kit(Backend::Redis).run(async |kit| {
        let mut run = Run::start(&mut lockctl(&kit.url(""), "run a", STUBBORN));
        let pids = run.process.expect("pids");
        revoke(kit, "a").await;
        let said = "lockctl: lock \"a\" was removed from the server, so the command was ended\n";
        assert_eq!(run.outcome().await, (76, said.into()));
        assert!(are_dead(&pids));
    });
}

#[test]
fn loss_does_not_claim_to_have_ended_a_command_that_exited() {
    kit(Backend::Redis).run(async |kit| {
        let mut run = Run::start(&mut lockctl(&kit.url(""), "run a", "echo pid $$; read _"));
        let pid = run.process.expect("pid");
        stop(&run.process.id().to_string()).await;
        run.process.say("");
        eventually("the command exits", async || are_dead(&pid)).await;
        shows(&kit.client("").await, "a", Some(0), 0).await;
        run.process.signal(Signal::SIGCONT);
        let (code, said) = run.outcome().await;
        assert!(code == 76 && said.contains("had exited"), "{said}");
    });
}

#[test]
fn loss_says_that_what_may_not_be_signalled_is_still_running() {
    for script in [PrivilegedRun::AS_COMMAND, PrivilegedRun::AS_CHILD] {
        kit(Backend::Redis).run(async |kit| {
            let mut privileged = PrivilegedRun::start(&kit.url(""), script).await;
            revoke(kit, "a").await;
            assert_eq!(privileged.run.outcome().await.0, 76);
            privileged.assert_reported_as_running();
        });
    }
}

#[test]
fn killed_command_whose_child_may_not_be_signalled_is_reported() {
    kit(Backend::Redis).run(async |kit| {
        let mut privileged = PrivilegedRun::start(&kit.url(""), PrivilegedRun::AS_CHILD).await;
        privileged.run.process.signal(Signal::SIGTERM);
        assert_eq!(privileged.run.outcome().await.0, 143);
        privileged.assert_reported_as_running();
    });
}

#[test]
fn supervisor_reports_what_it_may_not_signal() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        kit(Backend::Redis).run(async |kit| {
            let privileged = PrivilegedRun::start(&kit.url(""), PrivilegedRun::AS_CHILD).await;
            privileged.run.process.signal(signal);
            privileged.run.says("still running").await;
            privileged.assert_reported_as_running();
        });
    }
}

#[test]
fn signal_that_cannot_be_forwarded_is_reported_and_the_lock_is_kept() {
    kit(Backend::Redis).run(async |kit| {
        let privileged = PrivilegedRun::start(&kit.url(""), PrivilegedRun::AS_COMMAND).await;
        privileged.run.process.signal(Signal::SIGTERM);
        privileged.run.says("cannot forward SIGTERM").await;
        assert!(kit.client("").await.try_lock("a").await.unwrap().is_none());
    });
}

/// Returns once the command is over, and only `--min-hold` keeps the lock.
async fn in_min_hold(url: &str, min_hold: &str) -> Run {
    let words = format!("run --min-hold {min_hold} a");
    let run = Run::start(&mut lockctl(url, &words, "echo pid $$; exit 7"));
    let command = format!("/proc/{}", run.process.expect("pid"));
    eventually("the command is reaped", async || !fs::exists(&command).unwrap()).await;
    run
}

#[test]
fn min_hold_that_is_cut_short_says_why() {
    kit(Backend::Redis).run(async |kit| {
        let mut run = in_min_hold(&kit.url(""), "1h").await;
        run.process.signal(Signal::SIGTERM);
        let (code, said) = run.outcome().await;
        assert!(code == 7 && said.contains("--min-hold") && said.contains("SIGTERM"), "{said}");

        let mut run = in_min_hold(&kit.url(""), "1h").await;
        revoke(kit, "a").await;
        let (code, said) = run.outcome().await;
        assert!(code == 7 && said.contains("--min-hold") && said.contains("removed"), "{said}");
    });
}

#[test]
fn durations_near_the_largest_instant_wait_as_any_other() {
    kit(Backend::Redis).run(async |kit| {
        let (url, client) = (kit.url(""), kit.client("").await);
        let uptime = clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap().tv_sec();
        let largest = (i64::MAX - uptime).cast_unsigned();
        for seconds in [largest - 60, largest, largest + 1, u64::MAX] {
            let mut holder = in_min_hold(&url, &format!("{seconds}s")).await;
            let mut waiter = Run::start(&mut lockctl(&url, &format!("run -w {seconds}s a"), ":"));
            shows(&client, "a", Some(1), 1).await;
            holder.process.signal(Signal::SIGTERM);
            assert_eq!(holder.outcome().await.0, 7);
            assert_eq!(waiter.outcome().await, (0, String::new()));
        }
    });
}

#[test]
fn release_that_gets_no_answer_is_reported_and_the_status_is_the_commands() {
    kit(Backend::Redis).run(async |kit| {
        let (far, proxy) = kit.proxied();
        let url = far.url("ttl=1h&request_timeout=2s");
        let mut run = Run::start(&mut lockctl(&url, "run -w 1h a", "echo ready; read _; exit 7"));
        run.process.expect("ready");
        proxy.cut();
        run.process.say("");
        let (code, said) = run.outcome().await;
        assert!(code == 7 && said.contains("may stay taken until its TTL"), "{code} {said}");
    });
}
