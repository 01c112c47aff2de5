//! The released `lockctl` and today's share locks, as they do while a fleet is upgraded.
//!
//! `scripts/test-long` builds the released ones, and runs these tests.

use std::env;

use lock_any::{LockAdmin, Request};

use super::*;

const BUSY: i32 = 75;

/// One version of `lockctl`, and the name "a" on one server.
struct Lockctl {
    program: String,
    url: String,
}

impl Lockctl {
    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.env("LOCK_URL", &self.url).args(words.split_whitespace());
        command
    }

    /// Waits for the lock, prints its token, and holds it until it is sent a line.
    fn start(&self, flags: &str) -> Process {
        let script = "echo token $LOCK_TOKEN; read _";
        Process::converse(self.command(&format!("run {flags} a -- sh -c")).arg(script))
    }

    /// The exit code of a single attempt.
    fn attempt(&self, flags: &str) -> i32 {
        self.command(&format!("run -n {flags} a -- true")).status().unwrap().code().unwrap()
    }
}

/// Waits for the grant.
fn token(process: &Process) -> u64 {
    process.expect("token").parse().unwrap()
}

async fn finish(mut holder: Process) {
    holder.say("");
    assert_eq!(exit_code(&mut holder).await, 0);
}

async fn lock_is_handed_over_in_order_with_rising_tokens(kit: &Kit, [one, other]: [&Lockctl; 2]) {
    let client = kit.client("").await;
    let mut holder = one.start("");
    let mut last_token = token(&holder);
    for flags in ["", "-s", "--permits 2"] {
        assert_eq!(other.attempt(flags), BUSY, "{flags}");
    }
    let mut waiters = Vec::new();
    for version in [other, one, other] {
        waiters.push(version.start(""));
        shows(&client, "a", Some(1), waiters.len()).await;
    }
    for waiter in waiters {
        assert!(waiter.stays_silent());
        finish(holder).await;
        let next_token = token(&waiter);
        assert!(next_token > last_token);
        (holder, last_token) = (waiter, next_token);
    }
    finish(holder).await;

    // Also when the name has been out of use in between.
    let holder = one.start("");
    assert!(token(&holder) > last_token);
    finish(holder).await;
}

async fn readers_share_and_a_writer_waits_for_all(kit: &Kit, [one, other]: [&Lockctl; 2]) {
    let client = kit.client("").await;
    let first = one.start("-s");
    let first_token = token(&first);
    assert_eq!(other.attempt(""), BUSY);
    let second = other.start("-s");
    let second_token = token(&second);
    let writer = other.start("");
    shows(&client, "a", Some(2), 1).await;
    let late_readers = [one.start("-s"), other.start("-s")];
    shows(&client, "a", Some(2), 3).await;

    finish(second).await;
    assert!(writer.stays_silent());
    finish(first).await;
    let writer_token = token(&writer);
    assert!(writer_token > first_token.max(second_token));
    assert!(late_readers.iter().all(Process::stays_silent));
    finish(writer).await;
    assert!(late_readers.iter().all(|reader| token(reader) > writer_token));
    for reader in late_readers {
        finish(reader).await;
    }
}

async fn permits_are_counted_together(kit: &Kit, [one, other]: [&Lockctl; 2]) {
    let (client, permit) = (kit.client("").await, "--permits 2");
    let first = one.start(permit);
    token(&first);
    let second = other.start(permit);
    let second_token = token(&second);
    assert_eq!([one.attempt(permit), other.attempt(permit), other.attempt("")], [BUSY; 3]);
    let third = one.start(permit);
    shows(&client, "a", Some(2), 1).await;
    let fourth = other.start(permit);
    shows(&client, "a", Some(2), 2).await;

    // The later holder leaves first, so each waiter is woken by the other version.
    finish(second).await;
    let third_token = token(&third);
    assert!(fourth.stays_silent());
    finish(first).await;
    assert!(second_token < third_token && third_token < token(&fourth));
    finish(third).await;
    finish(fourth).await;
}

async fn holder_is_kept_while_it_lives_and_no_longer(kit: &Kit, [one, other]: [&Lockctl; 2]) {
    let client = kit.client("").await;
    let (ttl, holder) = (Duration::from_secs(30), one.start(""));
    let holder_token = token(&holder);
    let granted = Instant::now();
    let waiter = other.start("");
    shows(&client, "a", Some(1), 1).await;
    while granted.elapsed() < ttl * 5 / 4 {
        assert!(waiter.stays_silent());
    }
    holder.signal(Signal::SIGKILL);
    assert!(token(&waiter) > holder_token);
    finish(waiter).await;
}

async fn holder_is_shown_and_can_be_released(_: &Kit, [one, other]: [&Lockctl; 2]) {
    let mut holder = one.start("--note deploy");
    let holder_token = token(&holder).to_string();
    let status = output_of(&mut other.command("status a --json"));
    let status: Value = serde_json::from_str(&status).unwrap();
    assert_eq!(status["holders"][0]["token"], holder_token);
    assert_eq!(status["holders"][0]["note"], "deploy");
    output_of(&mut other.command(&format!("release a --token {holder_token}")));
    assert_eq!(exit_code(&mut holder).await, 76);
}

/// The released one as the taker knows nothing of this.
async fn released_holder_is_waited_for_after_a_forced_release(
    _: &Kit,
    [one, other]: [&Lockctl; 2],
) {
    if other.program != LOCKCTL {
        return;
    }
    let script = format!("echo token $LOCK_TOKEN; {STUBBORN}");
    let holder = Process::converse(one.command("run a -- sh -c").arg(script));
    let (holder_token, pids) = (token(&holder), holder.expect("pids"));
    let waiter = other.start("");
    let _release =
        Process::converse(&mut other.command(&format!("release a --token {holder_token}")));
    assert!(token(&waiter) > holder_token && are_dead(&pids));
    finish(waiter).await;
}

async fn kept_hold_excludes_both_versions_until_it_has_run_out(
    kit: &Kit,
    [one, other]: [&Lockctl; 2],
) {
    let client = kit.client("").await;
    let keep = async |keep_for| {
        let guard = client.acquire(Request::new("a").with_keep_for(keep_for)).await.unwrap();
        let token = guard.token();
        guard.release().await.unwrap();
        token
    };
    let token_of_an_hour = keep(Duration::from_secs(3600)).await;
    assert_eq!([one.attempt(""), other.attempt("-s")], [BUSY; 2]);
    assert!(client.force_release("a", token_of_an_hour).await.unwrap());

    let (asked, keep_for) = (Instant::now(), Duration::from_secs(3));
    let (kept_token, waiter) = (u64::from(keep(keep_for).await), one.start(""));
    // On ZooKeeper, 34934e3 cannot remove a keep that is over, but this inspection does.
    eventually("the keep is over", async || {
        let status = client.inspect("a").await.unwrap();
        status.holders().iter().all(|holder| holder.token().map(u64::from) != Some(kept_token))
    })
    .await;
    assert!(token(&waiter) > kept_token && asked.elapsed() >= keep_for);
    finish(waiter).await;
}

async fn kept_hold_of_one_version_is_extended_and_released_by_the_other(
    _: &Kit,
    [one, other]: [&Lockctl; 2],
) {
    let kept = output_of(&mut one.command("acquire a --keep-for 1h"));
    assert_eq!(other.attempt(""), BUSY);
    output_of(&mut other.command(&format!("extend a --token {kept} --keep-for 2h")));
    assert_eq!(one.attempt(""), BUSY);
    output_of(&mut other.command(&format!("release a --token {kept}")));
    let holder = other.start("");
    assert!(token(&holder) > kept.parse().unwrap());
    finish(holder).await;
}

/// Runs `test` on each of `backends`, and with each version in each part, all at once.
fn in_both_directions(
    release: &str,
    backends: &[Backend],
    test: impl AsyncFn(&Kit, [&Lockctl; 2]) + Sync,
) {
    let folder = env::var("LOCK_TEST_RELEASES").expect("run scripts/test-long");
    let released = format!("{folder}/lockctl-{release}");
    let run = |backend, programs: [&str; 2]| {
        let kit = kit(backend);
        let [one, other] =
            programs.map(|program| Lockctl { program: program.to_owned(), url: kit.url("") });
        kit.run(async |kit| test(kit, [&one, &other]).await);
    };
    thread::scope(|scope| {
        for &backend in backends {
            for (first, programs) in
                [(release, [&*released, LOCKCTL]), ("today", [LOCKCTL, &released])]
            {
                let named = thread::Builder::new().name(format!("{backend:?}, {first} first"));
                named.spawn_scoped(scope, move || run(backend, programs)).unwrap();
            }
        }
    });
}

/// The tests that every release takes, and `$more`.
macro_rules! release {
    ($module:ident, $commit:literal, [$($backend:ident),*] $(, $more:ident)*) => {
        mod $module {
            const BACKENDS: &[crate::Backend] = &[$(crate::Backend::$backend),*];

            release!(@tests $commit
                lock_is_handed_over_in_order_with_rising_tokens
                readers_share_and_a_writer_waits_for_all
                permits_are_counted_together
                holder_is_kept_while_it_lives_and_no_longer
                holder_is_shown_and_can_be_released
                released_holder_is_waited_for_after_a_forced_release
                kept_hold_excludes_both_versions_until_it_has_run_out
                $($more)*
            );
        }
    };
    (@tests $commit:literal $($test:ident)*) => {$(
        #[test]
        #[ignore = "needs the released lockctl; run scripts/test-long"]
        fn $test() {
            crate::released::in_both_directions($commit, BACKENDS, crate::released::$test);
        }
    )*};
}

mod long {
    release!(first_layout, "34934e3", [ZooKeeper, Redis, Etcd]);
    release!(
        kept_holds_and_stores,
        "27379f5",
        [ZooKeeper, Redis, Etcd, Postgres, MySql, Sqlite],
        kept_hold_of_one_version_is_extended_and_released_by_the_other
    );
    release!(
        kubernetes,
        "27379f5",
        [Kubernetes],
        kept_hold_of_one_version_is_extended_and_released_by_the_other
    );
}
