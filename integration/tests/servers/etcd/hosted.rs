//! Roles, authentication that comes and goes, and proxies.

use std::{
    env, fs,
    process::{Command, Stdio},
};

use lock_any::{DistributedLockExt, ErrorKind, Request};
use lock_testkit::{
    Backend, Kit, Setup, eventually, granted, is_renewed, queued,
    support::{Port, Process},
};

use crate::common::{self, connect};

fn kit() -> Kit {
    common::kit(Setup::new(Backend::Etcd).config("--bcrypt-cost=4"))
}

/// This also ends the user's auth tokens, as their expiry would.
fn set_password_of_app(kit: &Kit, password: &str) {
    let mut passwd = Command::new("etcdctl");
    passwd.env("ETCDCTL_API", "3").args(["--endpoints", &kit.servers().addresses()[0]]);
    passwd.args(["--dial-timeout=2m", "--command-timeout=2m"]);
    passwd.args(["--user=root:root", "user", "passwd", "app", "--interactive=false"]);
    let passwd = Process::converse(&mut passwd);
    passwd.say(password);
    passwd.expect("Password updated");
}

fn cli(kit: &Kit, commands: &str) {
    for command in commands.split(';') {
        kit.servers().cli(0, &command.split_whitespace().collect::<Vec<_>>());
    }
}

#[test]
fn role_with_a_prefix_holds_and_waits_while_authentication_and_passwords_change() {
    kit().run(async |kit| {
        cli(kit, "user add root:root; user grant-role root root; user add app:old; role add locker; \
                  role grant-permission locker --prefix readwrite /myapp/; user grant-role app locker");
        let file = kit.servers().home(0).join("password");
        fs::write(&file, "old\n").unwrap();
        let settings = format!("prefix=/myapp/&user=app&password_file={}", file.display());
        let url = kit.url(&settings).replace("etcd://", "etcd://http://");
        let (one, other) = (kit.connect(url.clone()).await.unwrap(), kit.connect(url).await.unwrap());
        let holder = one.lock("held").await.unwrap();
        for (change, password) in [
            ("auth enable", "old"),
            ("passwd", "new"),
            ("--user=root:root auth disable", "new"),
        ] {
            let (blocker, waiter) = (one.lock("a").await.unwrap(), queued(&other, Request::new("a")).await);
            fs::write(&file, password).unwrap();
            if change == "passwd" {
                set_password_of_app(kit, password);
            } else {
                cli(kit, change);
            }
            is_renewed(&holder).await;
            blocker.release().await.unwrap();
            granted(waiter).await.release().await.unwrap();
        }
        assert_eq!(other.list("").await.unwrap(), ["held"]);
        assert!(kit.servers().cli(0, &["get", "", "--prefix", "--keys-only"]).starts_with("/myapp/test-"));
        holder.release().await.unwrap();
    });
}

#[test]
fn right_to_write_is_named_where_it_is_missing() {
    kit().run(async |kit| {
        cli(kit, "user add root:root; user grant-role root root; user add app:pw; role add reader; \
                  role grant-permission reader --prefix read locks/; user grant-role app reader; auth enable");
        let missing = async |user: &str| {
            let url = kit.servers().url().replace("://", &format!("://{user}@"));
            connect(&url).await.unwrap().missing_rights().await.unwrap()
        };
        assert_eq!(missing("app:pw").await, ["write on the prefix locks/"]);
        assert_eq!(missing("root:root").await, [""; 0]);
    });
}

#[test]
fn grpc_proxy_is_refused_by_name_and_a_gateway_works() {
    kit().run(async |kit| {
        for kind in ["grpc-proxy", "gateway"] {
            let (port, program) = (Port::reserve(), env::var_os("LOCK_TEST_ETCD_SERVER"));
            let mut proxy = Command::new(program.unwrap_or("etcd".into()));
            proxy.args([
                kind,
                "start",
                "--endpoints",
                &kit.servers().addresses()[0],
                "--listen-addr",
                &port.address(),
            ]);
            let _proxy = Process::start(
                proxy
                    .current_dir(kit.servers().home(0))
                    .stdout(Stdio::null())
                    .stderr(Stdio::null()),
            );
            let connect = || kit.connect(format!("etcd://{}", port.address()));
            eventually("it answers", async || {
                connect().await.err().is_none_or(|error| error.kind() != ErrorKind::Unavailable)
            })
            .await;
            match connect().await {
                Ok(client) => assert!(kind == "gateway" && client.lock("a").await.is_ok()),
                Err(error) => {
                    assert!(kind == "grpc-proxy" && error.to_string().contains(kind), "{error}")
                }
            }
        }
    });
}

#[test]
fn holder_and_waiter_go_on_when_the_auth_token_is_no_longer_valid() {
    kit().run(async |kit| {
        cli(kit, "user add root:root; user grant-role root root; user add app:s3cret; role add locker; \
                  role grant-permission locker --prefix readwrite locks/; user grant-role app locker; auth enable");
        let url = |credentials: &str| format!("etcd://{credentials}{}", kit.servers().addresses()[0]);
        let (one, other) = (
            kit.connect(url("app:s3cret@")).await.unwrap(),
            kit.connect(url("app:s3cret@")).await.unwrap(),
        );
        let (first, second) = (one.lock("a").await.unwrap(), one.lock("b").await.unwrap());
        let early = queued(&other, Request::new("a")).await;
        set_password_of_app(kit, "s3cret");
        let late = queued(&other, Request::new("b")).await;
        is_renewed(&first).await;
        for (holder, waiter) in [(first, early), (second, late)] {
            holder.release().await.unwrap();
            granted(waiter).await.release().await.unwrap();
        }
        for url in [url("app:wr0ng@"), url(""), url("app:s3cret@") + "?namespace=theirs"] {
            let error = kit.connect(url).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
            let shown = format!("{error} {error:?} {one:?}");
            assert!(!shown.contains("wr0ng") && !shown.contains("s3cret"));
        }
    });
}
