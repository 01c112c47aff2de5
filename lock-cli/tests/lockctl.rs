//! `lockctl` as a process, on real servers.

#![cfg(all(feature = "zk", feature = "redis", feature = "etcd"))]

use std::{
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use lock_any::{DistributedLock, DistributedLockExt};
use lock_testkit::{
    Backend, Kit, Site, eventually, shows, soon,
    support::{Port, Process, Signal, output_of},
};
use serde_json::{Value, json};

const LOCKCTL: &str = env!("CARGO_BIN_EXE_lockctl");
/// Ignores TERM, as does its child, and prints both their process ids.
const STUBBORN: &str = "trap '' TERM; sleep 600 & echo pids $$ $!; wait";

fn kit(backend: Backend) -> Kit {
    Kit::new(Site::shared(backend), |url| async move { lock_any::connect(&url).await })
}

/// `words` are split at spaces; a script, if any, is run by `sh` under the lock.
fn lockctl(url: &str, words: &str, script: &str) -> Command {
    let mut command = Command::new(LOCKCTL);
    command.env("LOCK_URL", url).args(words.split(' '));
    if !script.is_empty() {
        command.args(["--", "sh", "-c", script]);
    }
    command
}

/// The exit code, and all that was printed.
fn outcome(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
    )
}

async fn exit_code(process: &mut Process) -> i32 {
    eventually("lockctl ends", async || process.exit_code().is_some()).await;
    process.exit_code().unwrap()
}

fn are_dead(pids: &str) -> bool {
    pids.split(' ').all(|pid| {
        !fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
    })
}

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
        ("-w 0.2", 75),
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
    waiter.signal(Signal::SIGTERM);
    assert_eq!(
        (exit_code(&mut waiter).await, client.inspect("a").await.unwrap().waiting()),
        (143, 0)
    );
    holder.signal(Signal::SIGUSR1);
    holder.expect("usr1");
    holder.signal(Signal::SIGTERM);
    assert_eq!(exit_code(&mut holder).await, 3);

    // The command dies of TERM, and its child, which ignores that, must not outlast the lock.
    let mut holder = Process::converse(&mut lockctl(
        &kit.url("ttl=2s"),
        "run a",
        "sh -c \"trap '' TERM; echo pids \\$$; exec sleep 600\"; true",
    ));
    let pids = holder.expect("pids");
    holder.signal(Signal::SIGTERM);
    assert_eq!(exit_code(&mut holder).await, 143);
    eventually("the child is dead", async || are_dead(&pids)).await;
}

async fn group_is_dead_before_the_next_grant(kit: &Kit) {
    let client = kit.client("").await;
    for (signal, code) in [(None, 76), (Some(Signal::SIGSTOP), 76), (Some(Signal::SIGKILL), 137)] {
        let (far, proxy) = kit.proxied();
        let mut holder =
            Process::converse(lockctl(&far.url("ttl=2s"), "run a", STUBBORN).stderr(Stdio::null()));
        let pids = holder.expect("pids");
        signal.map_or_else(|| proxy.freeze(), |signal| holder.signal(signal));
        let _next = soon(client.lock("a")).await.unwrap();
        assert!(are_dead(&pids), "{signal:?}");
        holder.signal(Signal::SIGCONT);
        assert_eq!(exit_code(&mut holder).await, code);
    }
}

async fn status_shows_the_holder_and_release_ends_it(kit: &Kit) {
    let (url, name) = (kit.url("ttl=4s"), "a\x1b[2J\u{9b}");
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
    assert!(
        printed[2] == printed[3] && printed[2].lines().count() == 2 && printed[2].contains(token)
    );

    assert_eq!(outcome(&mut lockctl(&url, &format!("release {name} --token 1"), "")).0, 1);
    assert_eq!(outcome(&mut lockctl(&url, &format!("release {name} --token {token}"), "")).0, 0);
    holder.expect("term");
    assert_eq!(exit_code(&mut holder).await, 76);
    eventually("the command is dead", async || are_dead(&pids)).await;
    let report = output_of(&mut lockctl(&url, "doctor", ""));
    assert!(report.contains("median") && report.contains("granted TTL       4s"), "{report}");
}

async fn shell_buyers_sell_exactly_what_they_count(kit: &Kit) {
    let stock = tempfile::NamedTempFile::new().unwrap();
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

macro_rules! on_every_server {
    ($($test:ident)*) => {$(
        #[test]
        fn $test() {
            for backend in [Backend::ZooKeeper, Backend::Redis, Backend::Etcd] {
                println!("on {backend:?}");
                kit(backend).run(super::$test);
            }
        }
    )*};
}

mod every_server {
    use super::{Backend, kit};

    on_every_server! {
        command_gets_its_streams_its_token_and_its_exit_status
        flags_mean_what_they_do_in_flock
        signals_reach_the_command_or_end_the_wait
        group_is_dead_before_the_next_grant
        status_shows_the_holder_and_release_ends_it
        shell_buyers_sell_exactly_what_they_count
    }
}

#[test]
fn lock_that_would_exclude_nobody_is_refused() {
    for url in ["", " MEMORY://?ttl=3s"] {
        let (code, said) = outcome(&mut lockctl(url, "run a", "echo ran"));
        assert!(code == 2 && said.contains("exclude nobody"), "{said}");
    }
    let url = format!("redis://app:s3cret@{}", Port::reserve().address());
    let (code, said) = outcome(&mut lockctl(&url, "run a", "echo ran"));
    assert!(code == 69 && said.contains("refused"), "{said}");
    assert!(!(said + &output_of(&mut lockctl(&url, "--help", ""))).contains("s3cret"));
    assert!(output_of(&mut lockctl("", "completions bash", "")).contains("--min-hold"));
}

#[test]
fn command_keeps_the_terminal() {
    kit(Backend::Redis).run(async |kit| {
        let (client, folder) = (kit.client("").await, tempfile::tempdir().unwrap());
        let tmux = |words: &[&str]| {
            let mut tmux = Command::new("tmux");
            tmux.args(["-f", "/dev/null", "-S"]).arg(folder.path().join("socket")).args(words);
            tmux.env("LOCK_URL", kit.url("")).env("L", LOCKCTL);
            tmux
        };
        let _server = Process::start(tmux(&["-D"]).stdin(Stdio::null()));
        eventually("tmux listens", async || folder.path().join("socket").exists()).await;
        output_of(&mut tmux(&["new-session", "-d", "-x", "150", "-y", "100", "bash --norc"]));
        let keys = async |keys: &[&str], then_shown: &str| {
            output_of(tmux(&["send-keys"]).args(keys));
            eventually(then_shown, async || {
                output_of(&mut tmux(&["capture-pane", "-p"])).contains(then_shown)
            })
            .await;
        };

        let holder =
            client.acquire(lock_any::Request::new("a").with_metadata("deploy")).await.unwrap();
        keys(
            &["sh -c '$L run a -- sed -u s/^/got:/; exit 9'", "Enter"],
            "waiting for a: 1 waiting, held by",
        )
        .await;
        holder.release().await.unwrap();
        keys(&["one", "Enter"], "got:one").await;
        // Ctrl-C ends the calling script too.
keys(&["C-c"], "^C").await;
shows(&client, "a", Some(0), 0).await;
keys(&["echo status:$?", "Enter"], "status:130").await;
keys(&["$L run a -- sh -c 'stty -echo; kill -9 $$'; echo modes: $(stty -a | grep -o '.echo ').", "Enter"], "modes: echo .").await;
        let piped = "$L run a -- sh -c 'echo in:$LOCK_NAME; exec sed -u s/^/got:/' | cat";
        keys(&[piped, "Enter"], "in:a").await;
        keys(&["piped", "Enter"], "got:piped").await;
        keys(&["C-z"], "Stopped").await;
        keys(&["echo fg:$((1+1)); fg", "Enter"], "fg:2").await;
        keys(&["back", "Enter"], "got:back").await;
        keys(&["C-d"], "").await;
        shows(&client, "a", Some(0), 0).await;
        keys(
            &["PS1='inside:$LOCK_NAME ' $L run a -- bash --norc; echo status:$?", "Enter"],
            "inside:a",
        )
        .await;
        keys(&["exit 5", "Enter"], "status:5").await;
    });
}

#[test]
fn ten_thousand_odd_command_lines_cause_no_panic() {
    const WORDS: &str = "run status list release doctor completions bash -n -w -E -s --permits --note --min-hold --token \
                         --json -- a true 0 -1 1e309 nan 256 0.001 1ms 18446744073709551616 9223372036854775807 - -nw0 \
                         --permits=4294967295 --wait=1e18 é🔒 % {a} \x1b[2J --url=zk:// --url=redis://[ --url=memory://";
    let site = Site::shared(Backend::Redis);
    let mut words: Vec<OsString> = WORDS.split_whitespace().map(Into::into).collect();
    words.extend([OsString::new(), OsString::from_vec(vec![0xff]), "x".repeat(5000).into()]);
    let try_some = |seed: u64| {
        let (mut random, url) = (
            fastrand::Rng::with_seed(seed),
            site.url(&format!("namespace=odd-{}-{seed}", std::process::id())),
        );
        for _ in 0..2500 {
            let mut line = vec![&words[random.usize(..6)]];
            line.extend((0..random.usize(..4)).map(|_| &words[random.usize(..words.len())]));
            let mut command = Command::new(LOCKCTL);
            command
                .env("LOCK_URL", &url)
                .args(&line)
                .args(["a", "--", "true"].iter().filter(|_| line[0] == "run"));
            let (code, said) = outcome(command.stdin(Stdio::null()));
            assert!(
                [0, 1, 2, 126, 127].contains(&code) && !said.contains("panicked"),
                "{line:?}: {code} {said}"
            );
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || try_some(seed)))));
}
