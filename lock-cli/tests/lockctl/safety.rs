//! The command never outlasts the lock, and the lock is not used up by a command that never ran.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use lock_testkit::{Setup, support::Clock};

use super::*;

/// One child leaves the group and the session, and another its parent too. All ignore TERM.
const DAEMONS: &str = "trap '' TERM; setsid sleep 600 & one=$!; \
                       other=$(setsid sh -c 'sleep 600 >/dev/null & echo $!'); echo pids $$ $one $other; wait";

#[test]
fn every_descendant_ends_with_the_lock() {
    kit(Backend::Redis).run(async |kit| {
        let url = kit.url("");
        let mut job = Process::converse(&mut lockctl(&url, "run --max-hold 3s a", DAEMONS));
        let pids = job.expect("pids");
        assert_eq!(exit_code(&mut job).await, 124);
        assert!(are_dead(&pids));

        let job = Process::converse(&mut lockctl(&url, "run a", DAEMONS));
        let pids = job.expect("pids");
        job.signal(Signal::SIGKILL);
        eventually("all have ended", async || are_dead(&pids)).await;
    });
}

#[test]
fn daemon_of_a_command_that_ends_normally_is_left_alone() {
    kit(Backend::Redis).run(async |kit| {
        let (code, pid) = outcome(&mut lockctl(
            &kit.url(""),
            "run a",
            "setsid sleep 600 >/dev/null 2>&1 & echo $!",
        ));
        assert!(code == 0 && !are_dead(pid.trim()));
        send(pid.trim(), Signal::SIGKILL);
    });
}

#[test]
fn release_returns_once_the_holders_command_has_ended() {
    for backend in [Backend::Redis, Backend::Sqlite] {
        kit(backend).run(async |kit| {
            let url = kit.url("");
            let mut job = Process::converse(&mut lockctl(
                &url,
                "run a",
                &format!("echo token $LOCK_TOKEN; {DAEMONS}"),
            ));
            let (token, pids) = (job.expect("token"), job.expect("pids"));
            assert_eq!(
                outcome(&mut lockctl(&url, &format!("release a --token {token}"), "")),
                (0, String::new())
            );
            assert!(are_dead(&pids));
            assert_eq!(outcome(&mut lockctl(&url, "run -n a true", "")).0, 0);
            assert_eq!(exit_code(&mut job).await, 76);
        });
    }
}

#[test]
fn only_a_command_that_has_started_uses_up_the_keep() {
    kit(Backend::Sqlite).run(async |kit| {
        let run = |command, script| {
            outcome(&mut lockctl(&kit.url(""), &format!("run -n --keep-for 1h a{command}"), script))
                .0
        };
        assert_eq!([run(" no-such-program", ""), run(" /dev/null", "")], [127, 126]);
        assert_eq!([run("", "exit 127"), run(" true", "")], [127, 75]);
    });
}

#[test]
fn command_that_runs_as_another_user_is_refused_before_the_lock_is_taken() {
    let is_setuid = |file: &&str| {
        fs::metadata(file).is_ok_and(|file| file.mode() & 0o4000 != 0 && file.uid() == 0)
    };
    let program =
        ["/usr/bin/sudo", "/usr/bin/su", "/usr/bin/passwd"].into_iter().find(is_setuid).unwrap();
    // Where another user can run it. No server is there, so any attempt to lock would fail with 69.
    let (folder, port) = (TempDir::new().unwrap(), Port::reserve());
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    symlink(program, folder.path().join("become")).unwrap();
    let binary = fs::File::open(LOCKCTL).unwrap();
    for words in [
        &["become", "x"][..],
        &["env", "A=1", "nice", "-u", "NAME", "become"],
        &["-c", "cd / && exec become x"],
    ] {
        let mut command = Command::new("/proc/self/fd/0");
        command.stdin(binary.try_clone().unwrap()).args(["run", "-n", "a"]).args(words);
        command.env("LOCK_URL", format!("redis://{}", port.address())).env("PATH", folder.path());
        if nix::unistd::Uid::effective().is_root() {
            std::os::unix::process::CommandExt::uid(&mut command, 65534);
        }
        let (code, said) = outcome(&mut command);
        assert!(code == 2 && said.contains("runs as another user"), "{code} {said}");
    }
}

#[test]
fn time_asleep_counts_against_the_deadline() {
    kit(Backend::Redis).run(async |kit| {
        // The supervisor must also see it while `lockctl` is stopped.
        for (name, is_stopped) in [("a", false), ("b", true)] {
            let clock = Clock::behind_by(Duration::ZERO, &std::env::temp_dir());
            let mut command = lockctl(&kit.url("ttl=1h"), &format!("run {name}"), STUBBORN);
            clock.give_to(&mut command);
            let mut job = Process::converse(&mut command);
            let pids = job.expect("pids");
            clock.suspend(Duration::from_mins(20));
            assert!(job.stays_silent() && !are_dead(&pids));
            if is_stopped {
                stop(&job.id().to_string()).await;
            }
            clock.suspend(Duration::from_mins(40));
            eventually("the command is killed", async || are_dead(&pids)).await;
            job.signal(Signal::SIGCONT);
            assert_eq!(exit_code(&mut job).await, 76);
        }
    });
}

#[test]
fn single_attempt_waits_for_a_redis_that_has_just_started_and_says_why() {
    let (before_start, servers) =
        (Instant::now(), Setup::new(Backend::Redis).uptime(Duration::ZERO).start());
    let url = with_defaults(&format!("{}?ttl=20s", servers.url()));
    let (code, said) = outcome(&mut lockctl(&url, "run -n a true", ""));
    assert!(code == 0 && said.contains("has just started"), "{code} {said}");
    assert!(before_start.elapsed() >= Duration::from_secs(20));
}
