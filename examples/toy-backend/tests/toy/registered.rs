//! What a backend gets from `lock_any::register`, without any code of its own.

use std::{
    env,
    process::Command,
    sync::{Arc, Once},
    time::Duration,
};

use futures_util::StreamExt;
use lock_any::{
    Config, DistributedLock, DistributedLockExt, ErrorKind, Holder, LockAdmin, Options, Request,
    blocking,
};
use lock_testkit::{Server, queued, soon, support::with_defaults};
use tokio::time::sleep;
use toy_backend::ToyBackend;

use crate::server::{SECRET, ToyServer};

fn register() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| lock_any::register(ToyBackend).unwrap());
}

/// A server, and its URL with `settings` added.
fn start(settings: &str) -> (ToyServer, String) {
    register();
    let server = ToyServer::start();
    let url = with_defaults(&format!("{}&{settings}", server.url()));
    (server, url)
}

fn toyctl(url: &str, arguments: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_toyctl"));
    let output = command.env("LOCK_URL", url).args(arguments).output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

#[tokio::test]
async fn scheme_works_in_connect() {
    let (_server, url) = start("");
    let one = lock_any::connect(&url).await.unwrap();
    let other = lock_any::connect(&url).await.unwrap();
    let guard = one.lock("a").await.unwrap();
    assert!(other.try_lock("a").await.unwrap().is_none());
    guard.release().await.unwrap();
    assert!(other.try_lock("a").await.unwrap().is_some());
}

#[test]
fn scheme_works_in_the_blocking_api() {
    let (_server, url) = start("");
    let (one, other) = (blocking::connect(&url).unwrap(), blocking::connect(&url).unwrap());
    let guard = one.lock("a").unwrap();
    assert!(other.try_lock("a").unwrap().is_none());
    guard.release().unwrap();
    assert!(other.try_lock("a").unwrap().is_some());
}

#[test]
fn config_shows_the_default_port_and_no_secret() {
    register();
    let config: Config = "toy://host?secret=sesame&ttl=3s".parse().unwrap();
    assert_eq!(config.to_string(), "toy://host:4000");
    assert!(!format!("{config:?}").contains("sesame"), "{config:?}");
}

#[tokio::test]
async fn scheme_works_in_serde() {
    let (_server, url) = start("");
    let config: Config = serde_json::from_value(url.into()).unwrap();
    config.connect().await.unwrap().lock("a").await.unwrap().release().await.unwrap();
}

#[test]
fn scheme_works_in_lock_url() {
    let (_server, url) = start("");
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", "registered::child_locks_at_lock_url", "--ignored"]);
    let output = child.env("LOCK_URL", url).env("TOY_TEST_CHILD", "1").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

#[test]
#[ignore = "another test runs this as a process of its own"]
fn child_locks_at_lock_url() {
    if env::var_os("TOY_TEST_CHILD").is_some() {
        register();
        let client = blocking::Client::connect(&Config::from_env().unwrap()).unwrap();
        client.lock("a").unwrap().release().unwrap();
    }
}

#[test]
fn toyctl_runs_a_command_only_while_the_name_is_free() {
    let (_server, url) = start("");
    let run = || toyctl(&url, &["run", "job", "-n", "--", "echo", "ran"]);
    assert_eq!(run(), (Some(0), "ran\n".to_owned()));
    let _guard = blocking::connect(&url).unwrap().try_lock("job").unwrap().unwrap();
    assert_eq!(run(), (Some(75), String::new()));
}

#[test]
fn toyctl_status_shows_the_holder() {
    let (_server, url) = start("");
    let guard = blocking::connect(&url).unwrap().lock("job").unwrap();
    let (code, table) = toyctl(&url, &["status", "job"]);
    assert_eq!(code, Some(0));
    assert!(table.contains(&guard.token().to_string()), "{table}");
}

#[tokio::test]
async fn common_settings_apply() {
    let (_server, url) = start("ttl=45s&namespace=ours&max_waiters=1&thread=own");
    let config: Config = url.parse().unwrap();
    let (ours, rival) = (config.connect().await.unwrap(), config.connect().await.unwrap());
    assert_eq!(ours.ttl(), Duration::from_secs(45));
    let _guard = rival.lock("a").await.unwrap();

    let elsewhere = config.with_options(Options::new().with_namespace("theirs")).unwrap();
    assert!(elsewhere.connect().await.unwrap().try_lock("a").await.unwrap().is_some());

    let _waiter = queued(&(Arc::new(ours.clone()) as _), Request::new("a")).await;
    assert_eq!(soon(ours.lock("a")).await.unwrap_err().kind(), ErrorKind::Overloaded);
}

#[tokio::test]
async fn own_setting_reaches_the_server() {
    let (_server, url) = start("");
    let error = lock_any::connect(&url.replace(SECRET, "barley")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    assert!(!error.to_string().contains("barley"), "{error}");
}

#[test]
fn unknown_setting_is_refused_with_the_nearest_or_all_valid_ones() {
    register();
    let cases = [("secert", &["mean secret"][..]), ("colour", &["secret", "ttl", "namespace"])];
    for (key, words) in cases {
        let error = format!("toy://host?{key}=sesame").parse::<Config>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        let text = error.to_string();
        assert!(text.contains(key) && words.iter().all(|word| text.contains(word)), "{text}");
        assert!(!text.contains("sesame"), "{text}");
    }
}

#[test]
fn url_that_the_backend_refuses_is_no_config() {
    register();
    for url in ["toy://", "toy://one,two", "toy://user:password@host", "toy://host/path"] {
        assert_eq!(url.parse::<Config>().unwrap_err().kind(), ErrorKind::InvalidInput, "{url}");
    }
}

#[test]
fn scheme_that_is_taken_is_invalid_input() {
    register();
    let error = lock_any::register(ToyBackend).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("toy://"), "{error}");
}

#[tokio::test]
async fn tls_is_unsupported() {
    let (_server, url) = start("tls=true");
    assert_eq!(lock_any::connect(&url).await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn keep_for_and_extend_are_unsupported() {
    let (_server, url) = start("");
    let (client, minute) = (lock_any::connect(&url).await.unwrap(), Duration::from_secs(60));
    let error = client.acquire(Request::new("a").with_keep_for(minute)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    let guard = client.try_lock("a").await.unwrap().expect("the refused request left an entry");
    let error = client.extend("a", guard.token(), minute).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn watch_works_by_polling() {
    let (_server, url) = start("");
    let watcher = lock_any::connect(&url).await.unwrap();
    let holder = lock_any::connect(&url).await.unwrap();
    let mut changes = watcher.watch("a");
    let mut next_token = async || {
        let status = soon(changes.next()).await.unwrap().unwrap();
        status.holders().first().and_then(Holder::token)
    };
    assert_eq!(next_token().await, None);
    // The watcher is asked first, so that it waits for a change that has not happened yet.
    let (seen, guard) = tokio::join!(next_token(), async {
        sleep(Duration::from_millis(100)).await;
        holder.lock("a").await.unwrap()
    });
    assert_eq!(seen, Some(guard.token()));
    guard.release().await.unwrap();
    assert_eq!(next_token().await, None);
}
