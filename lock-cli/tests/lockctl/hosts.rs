//! Lines that were written for `flock`, containers, systemd, and servers that refuse.

use lock_testkit::Setup;

use super::*;

fn own_kit(setup: Setup) -> Kit {
    Kit::new(setup.start().into(), |url| async move { lock_any::connect(&url).await })
}

/// The processes that `pid` has started or inherited, and theirs.
fn descendants(pid: &str) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String =
        tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    lists
        .split_whitespace()
        .flat_map(|child| [vec![child.to_owned()], descendants(child)].concat())
        .collect()
}

fn is_cat(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "cat\n")
}

#[test]
fn lines_of_flock_work_after_run() {
    kit(Backend::Sqlite).run(async |kit| {
        let _reader = kit.client("").await.lock_shared("read").await.unwrap();
        for (words, expected_code, expected) in [
            ("-n job echo -l -n -- x", 0, "-l -n -- x\n"),
            ("job -n -- echo ran", 0, "ran\n"),
            ("-xn job -c echo\ta|tr\ta\tb", 0, "b\n"),
            ("--exclusive --nonblocking job --command exit\t3", 3, ""),
            ("-o --timeout 0.0 --conflict-exit-code=9 -e read true", 9, ""),
            ("-w60 -E9 --shared --nb -n read true", 0, ""),
            ("-sxn read true", 75, ""),
            ("-xsn read true", 0, ""),
            ("--verbose job true", 0, "getting the lock took"),
            ("--verbose -n read true", 75, "someone else holds it"),
            ("--keep-for 60 job true", 2, "with a unit"),
            ("-u job true", 2, "lockctl release"),
            ("--no-fork job true", 2, "must stay to renew"),
            ("-n 9", 2, "lockctl acquire"),
        ] {
            let (code, said) =
                outcome(lockctl(&kit.url(""), &format!("run {words}"), "").env("SHELL", "/bin/sh"));
            assert!(code == expected_code && said.contains(expected), "{words}: {code} {said}");
        }
    });
}

#[test]
fn orphans_are_reaped() {
    // A subreaper inherits them as a container's first process does, and needs no privileges.
    const AS_REAPER: &str = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1); os.execv(sys.argv[1], sys.argv[1:])";
    kit(Backend::Sqlite).run(async |kit| {
        // The first orphan dies of a real-time signal.
        let script =
            "(sh -c 'sleep 0.1; kill -40 $$' &); for n in $(seq 50); do (sleep 0.1 &); done; echo ready; read line; exit 7";
        let mut command = Command::new("/usr/bin/python3");
        command.args([
            "-c",
            AS_REAPER,
            LOCKCTL,
            "--url",
            &kit.url(""),
            "run",
            "a",
            "sh",
            "-c",
            script,
        ]);
        let mut job = Process::converse(&mut command);
        job.expect("ready");
        let pid = job.id().to_string();
        eventually("only the command and the two helpers are left", async || {
            descendants(&pid).len() == 3
        })
        .await;
        job.say("");
        assert_eq!(exit_code(&mut job).await, 7);
    });
}

#[test]
fn term_reaches_the_command_once_whether_one_process_or_all_are_sent_it() {
    kit(Backend::Sqlite).run(async |kit| {
        let (mut job, pid) = count_terms(kit);
        for to_all in [true, false, true] {
            let others = if to_all { descendants(&pid) } else { Vec::new() };
            stop(&pid).await;
            for process in [&pid].into_iter().chain(&others) {
                send(process, Signal::SIGTERM);
            }
            send(&pid, Signal::SIGCONT);
            job.expect("got TERM");
            // `lockctl` replaces a witness that has had a signal, once it runs.
            eventually("it has the command and two live helpers", async || {
                let children = descendants(&pid);
                let is_old_witness = |child: &String| others.contains(child) && is_cat(child);
                children.len() == 3
                    && !children.iter().any(|child| are_dead(child) || is_old_witness(child))
            })
            .await;
            assert!(job.stays_silent(), "it got TERM twice");
        }
        job.say("");
        assert_eq!(exit_code(&mut job).await, 0);
    });
}

/// Says when it gets TERM, ignores HUP, and ends after a line of input. It has no handler for TERM,
/// since Python would not run one for a signal that comes just before it blocks in `readline`.
const TERM_COUNTER: &str = "import os, signal, sys, threading
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
def count():
    while signal.sigwait([signal.SIGTERM]):
        os.write(1, b'got TERM\\n')
threading.Thread(target=count, daemon=True).start()
signal.signal(signal.SIGHUP, signal.SIG_IGN)
print('ready', flush=True)
sys.stdin.readline()";

/// Runs [`TERM_COUNTER`], and returns the process id of `lockctl` too.
fn count_terms(kit: &Kit) -> (Process, String) {
    let mut command = lockctl(&kit.url("ttl=60s"), "run a /usr/bin/python3 -c", "");
    let job = Process::converse(command.arg(TERM_COUNTER));
    job.expect("ready");
    let pid = job.id().to_string();
    (job, pid)
}

#[test]
fn child_of_a_shell_that_dies_of_term_gets_term_once() {
    for to_all in [true, false] {
        kit(Backend::Sqlite).run(async |kit| {
            let script = "/usr/bin/python3 -c \"$COUNTER\"; exit 1";
            let mut command = lockctl(&kit.url("ttl=60s"), "run a", script);
            let mut job = Process::converse(command.env("COUNTER", TERM_COUNTER));
            job.expect("ready");
            let pid = job.id().to_string();
            stop(&pid).await;
            send(&pid, Signal::SIGTERM);
            if to_all {
                for process in descendants(&pid) {
                    send(&process, Signal::SIGTERM);
                }
                job.expect("got TERM");
            }
            send(&pid, Signal::SIGCONT);
            if !to_all {
                job.expect("got TERM");
            }
            assert!(job.stays_silent(), "it got TERM twice");
            job.say("");
            assert_eq!(exit_code(&mut job).await, 143);
        });
    }
}

#[test]
fn term_and_hup_to_every_process_give_the_command_one_term() {
    kit(Backend::Sqlite).run(async |kit| {
        let (mut job, pid) = count_terms(kit);
        stop(&pid).await;
        for process in descendants(&pid).iter().chain([&pid]) {
            send(process, Signal::SIGTERM);
            send(process, Signal::SIGHUP);
        }
        job.expect("got TERM");
        send(&pid, Signal::SIGCONT);
        assert!(job.stays_silent(), "it got TERM twice");
        job.say("");
        assert_eq!(exit_code(&mut job).await, 0);
    });
}

#[test]
fn term_that_only_the_witness_got_does_not_hide_a_later_one() {
    kit(Backend::Sqlite).run(async |kit| {
        let (mut job, pid) = count_terms(kit);
        let witness = descendants(&pid).into_iter().find(|child| is_cat(child)).unwrap();
        send(&witness, Signal::SIGTERM);
        eventually("the witness is replaced, although signals keep coming", async || {
            send(&pid, Signal::SIGWINCH);
            are_dead(&witness)
        })
        .await;
        // This takes longer than the witness's signal is remembered.
        assert!(job.stays_silent());
        send(&pid, Signal::SIGTERM);
        job.expect("got TERM");
        job.say("");
        assert_eq!(exit_code(&mut job).await, 0);
    });
}

#[test]
fn servers_refusal_is_told_to_the_holder_and_the_waiter() {
    own_kit(Setup::new(Backend::Redis).config("save 1000000 1")).run(async |kit| {
        let with_stderr = |words| {
            let mut command = Command::new("sh");
            command.args(["-c", &format!("exec \"$0\" {words} 2>&1"), LOCKCTL]);
            Process::converse(command.env("LOCK_URL", kit.url("")))
        };
        let (client, mut holder) = (kit.client("").await, with_stderr("run a sleep 600"));
        shows(&client, "a", Some(1), 0).await;
        let waiter = with_stderr("run a true");
        shows(&client, "a", Some(1), 1).await;
        fs::create_dir(kit.servers().home(0).join("dump.rdb")).unwrap();
        kit.servers().cli(0, &["BGSAVE"]);
        assert!(waiter.expect("still waiting").contains("MISCONF"));
        assert!(holder.expect("could not be renewed").contains("MISCONF"));
        assert_eq!(exit_code(&mut holder).await, 76);
    });
}

#[test]
fn doctor_names_the_missing_right() {
    own_kit(Setup::new(Backend::Redis)).run(async |kit| {
        kit.servers().cli(0, &["ACL", "SETUSER", "default", "-zcount"]);
        let (code, said) = outcome(&mut lockctl(&kit.url(""), "doctor", ""));
        assert!(code == 77 && said.contains("lacks +zcount"), "{said}");
    });
    own_kit(Setup::new(Backend::Postgres)).run(async |kit| {
        assert!(output_of(&mut lockctl(&kit.url(""), "doctor", "")).contains("complete"));
        kit.servers().cli(
            0,
            &["CREATE USER app PASSWORD 'pw'; GRANT SELECT, INSERT, UPDATE ON lock_any TO app"],
        );
        // The finding must not depend on how fast the server answers.
        for run in 0..20 {
            let (code, said) =
                outcome(&mut lockctl(&kit.url("").replace("admin@", "app:pw@"), "doctor", ""));
            assert!(code == 77 && said.contains("lacks the right to delete"), "run {run}: {said}");
            assert!(!said.contains("the right to update"), "run {run}: {said}");
        }
    });
}

#[test]
fn doctor_only_warns_of_rights_that_locks_do_without() {
    own_kit(Setup::new(Backend::Redis)).run(async |kit| {
        for (rule, right) in [
            ("resetchannels", "&"),
            ("-publish", "+publish"),
            ("-scan", "+scan"),
            ("-info", "+info"),
        ] {
            kit.servers().cli(
                0,
                &[
                    "ACL",
                    "SETUSER",
                    "app",
                    "reset",
                    "on",
                    ">pw",
                    "~*",
                    "allchannels",
                    "+@all",
                    rule,
                ],
            );
            let (code, said) =
                outcome(&mut lockctl(&kit.url("user=app&password=pw"), "doctor", ""));
            assert!(code == 0 && said.contains(&format!("lacks {right}")), "{rule}: {code} {said}");
            assert!(said.contains("median") && said.contains("enough to lock"), "{said}");
        }
    });
}
