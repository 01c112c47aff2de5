//! What `lockctl` waits for, and what it tells an operator when it cannot go on.

use lock_any::Request;
use lock_testkit::{Servers, Setup};

use super::*;

#[test]
fn wait_that_times_out_names_the_holder_and_extend_says_why_not() {
    kit(Backend::Redis).run(async |kit| {
        let url = kit.url("");
        let holder =
            kit.client("").await.acquire(Request::new("a").with_metadata("v2.3")).await.unwrap();
        assert_eq!(
            outcome(&mut lockctl(&url, "acquire a -n --keep-for 1s", "")),
            (75, String::new())
        );
        // A slow answer gives another status, or no holder.
        eventually("the holder is named", async || {
            let (code, said) = outcome(&mut lockctl(&url, "acquire a -w 0.1 --keep-for 1s", ""));
            code == 75 && said.contains(&format!(":{} (v2.3)", std::process::id()))
        })
        .await;
        let mut extend = lockctl(&url, "extend a --keep-for 1s", "");
        let (code, said) = outcome(extend.env("LOCK_TOKEN", holder.token().to_string()));
        assert!(code == 1 && said.contains("is not kept"), "{said}");
    });
}

#[test]
fn common_slips_are_named() {
    let (postgres, empty) = (Servers::start(Backend::Postgres), NamedTempFile::new().unwrap());
    let (address, file) = (&postgres.addresses()[0], empty.path().display());
    for (url, cause) in [
        (format!("redis://{address}"), "another kind of server".to_owned()),
        (format!("redis://{address}?password_file={file}"), format!("\"{file}\" is empty")),
    ] {
        let (_, said) = outcome(&mut lockctl(&with_defaults(&url), "list", ""));
        assert!(said.contains(&cause), "{said}");
    }
}

#[test]
fn garbled_row_is_named_and_the_rest_are_listed() {
    let servers = Servers::start(Backend::Postgres);
    let url = with_defaults(&servers.url());
    output_of(&mut lockctl(&url, "acquire sound --keep-for 1h", ""));
    servers.cli(0, &["INSERT INTO lock_any VALUES ('locks/locks/garbled', 1, 1, 'x')"]);
    let (code, said) = outcome(&mut lockctl(&url, "list", ""));
    assert!(
        code == 0 && said.contains("sound") && said.contains("\"locks/locks/garbled\""),
        "{said}"
    );
}

#[tokio::test]
async fn server_at_its_limit_of_connections_is_waited_for_past_the_request_timeout() {
    let servers = Servers::start(Backend::Postgres);
    servers.cli(
        0,
        &["CREATE USER app PASSWORD 'pw' CONNECTION LIMIT 0; GRANT ALL ON SCHEMA public TO app"],
    );
    let url = format!("{}?request_timeout=10s&ttl=30s", servers.url().replace("admin@", "app:pw@"));
    let log = NamedTempFile::new().unwrap();
    let mut job = Process::start(lockctl(&url, "run a true", "").stderr(log.reopen().unwrap()));
    let is_told = async || fs::read_to_string(&log).unwrap().contains("too many connections");
    eventually("lockctl says why it waits", is_told).await;
    tokio::time::sleep(Duration::from_secs(11)).await;
    servers.cli(0, &["ALTER USER app CONNECTION LIMIT -1"]);
    assert_eq!(exit_code(&mut job).await, 0);
}

#[test]
fn job_that_locks_the_table_is_told_so() {
    let servers = Setup::new(Backend::MySql).start();
    let port = servers.addresses()[0].replace("127.0.0.1:", "");
    let dump = format!(
        "mariadb --no-defaults -uadmin -h127.0.0.1 -P{port} shop -e 'LOCK TABLES lock_any READ; DO SLEEP(600)'"
    );
    let url = with_defaults(&format!("{}?ttl=20s", servers.url()));
    let (code, said) = outcome(&mut lockctl(&url, "run a", &dump));
    assert!(code == 76 && said.contains("--single-transaction"), "{said}");
}
