//! The manual's shell blocks, its crontab line, its messages and its links. The README's blocks are
//! `cargo` commands, which `scripts/test-install` runs.

use std::{
    env,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use lock_testkit::Servers;
use nix::unistd::Uid;

use super::*;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The files in and below `folder` that end in `extension`.
fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let below = |path: PathBuf| match path.is_dir() {
        true => files(&path, extension),
        false => {
            Vec::from_iter(path.extension().is_some_and(|own| own == extension).then_some(path))
        }
    };
    fs::read_dir(folder).unwrap().flat_map(|entry| below(entry.unwrap().path())).collect()
}

fn page(name: &str) -> String {
    fs::read_to_string(root().join("docs").join(name)).unwrap()
}

/// All of a page's blocks in `language`, one after the other.
fn blocks(page: &str, language: &str) -> String {
    let start = format!("```{language}\n");
    page.split(&start).skip(1).map(|block| block.split("```").next().unwrap()).collect()
}

/// `lockctl cron` stays. In a page's script, it is ended once it has joined its job.
const PRELUDE: &str = r#"
lockctl() {
  if [[ $1 != cron ]]; then "$LOCKCTL" "$@"; return; fi
  "$LOCKCTL" "$@" &
  until "$LOCKCTL" status "$3#replicas" --json | grep -q client; do kill -0 $!; sleep 0.1; done
  kill $! && wait $!
}
"#;

/// Runs a page's shell blocks in an empty folder, with `real` in place of the server that it names.
fn run_page(name: &str, (named, real): (&str, &str), variables: &[(&str, &str)]) -> String {
    let (script, folder) = (blocks(&page(name), "sh"), TempDir::new().unwrap());
    assert!(!script.is_empty() && script.contains(named), "{name}");
    let script = PRELUDE.to_owned() + &script.replace(named, real);
    let mut bash = Command::new("bash");
    bash.env_clear().env("PATH", env::var("PATH").unwrap()).env("HOME", folder.path());
    bash.env("LOCKCTL", LOCKCTL).envs(variables.iter().copied()).current_dir(&folder);
    output_of(bash.args(["-euc", &script]))
}

fn assert_doctor_passes(name: &str, server: (&str, &str), variables: &[(&str, &str)]) {
    let said = run_page(name, server, variables);
    assert!(said.contains("complete"), "{name}: {said}");
}

/// With the database, the user and the table that its page has.
fn postgres() -> Servers {
    let servers = Servers::start(Backend::Postgres);
    servers.cli(0, &["CREATE USER app PASSWORD 'secret'"]);
    servers.cli(0, &["CREATE DATABASE shop"]);
    servers.cli(0, &["\\connect shop", "-c", &blocks(&page("postgresql.md"), "sql")]);
    servers
}

#[test]
fn pages_on_jobs_and_lockctl_run() {
    let said = run_page("run-a-job-once.md", ("", ""), &[]);
    assert!(
        ["migrating", "succeeded", "deploying"].iter().all(|word| said.contains(word)),
        "{said}"
    );
    assert!(run_page("lockctl.md", ("", ""), &[]).contains("four at a time"));
    assert_doctor_passes("troubleshooting.md", ("", ""), &[("LOCK_URL", "sqlite://locks.db")]);
}

#[test]
fn pages_on_databases_run() {
    assert_doctor_passes("sqlite.md", ("/var/lib", "$PWD"), &[]);
    let postgres = postgres();
    assert_doctor_passes("postgresql.md", ("db.example.com", &postgres.addresses()[0]), &[]);
    let mysql = Servers::start(Backend::MySql);
    mysql.cli(0, &["CREATE USER app IDENTIFIED BY 'secret'; GRANT ALL ON shop.* TO app"]);
    assert_doctor_passes("mysql.md", ("db.example.com", &mysql.addresses()[0]), &[]);
}

#[test]
fn pages_on_redis_zookeeper_and_etcd_run() {
    for (name, backend, hosts) in [
        ("redis.md", Backend::Redis, "redis.example.com"),
        ("zookeeper.md", Backend::ZooKeeper, "zk1,zk2,zk3"),
        ("etcd.md", Backend::Etcd, "etcd1,etcd2,etcd3"),
    ] {
        let servers = Servers::start(backend);
        let address = &servers.addresses()[0];
        assert_doctor_passes(name, (hosts, address), &[("ETCDCTL_ENDPOINTS", address)]);
    }
}

mod kubernetes {
    use super::*;

    #[test]
    fn page_runs() {
        let site = Site::shared_servers(Backend::Kubernetes);
        let url = site.servers().url();
        let (_, kubeconfig) = url.split_once("kubeconfig=").unwrap();
        assert_doctor_passes("kubernetes.md", ("", ""), &[("KUBECONFIG", kubeconfig)]);
    }
}

#[test]
fn no_other_page_for_users_has_a_shell_block() {
    let this_file = include_str!("manual.rs");
    for path in files(&root().join("docs"), "md") {
        let (name, text) = (path.file_name().unwrap(), fs::read_to_string(&path).unwrap());
        let is_run =
            this_file.contains(&format!("{name:?}")) && path.parent().unwrap().ends_with("docs");
        let is_cargo = |line: &str| line.contains("cargo ");
        assert!(is_run || blocks(&text, "sh").lines().all(is_cargo), "{path:?}");
        let doctests = fs::read_to_string(root().join("integration/src/lib.rs")).unwrap();
        let is_doctested = doctests.contains(path.strip_prefix(root()).unwrap().to_str().unwrap());
        assert!(is_doctested || !text.contains("```rust"), "{path:?}");
    }
}

/// Only the time, the paths and the server differ from the page's. It waits for up to a minute.
#[tokio::test]
async fn crontab_line_runs_once_on_two_hosts() {
    let (servers, shared) = (postgres(), TempDir::new().unwrap());
    let (folder, address) = (shared.path().to_str().unwrap(), &servers.addresses()[0]);
    let write = |name: &str, text: &str, mode| {
        fs::write(shared.path().join(name), text).unwrap();
        fs::set_permissions(shared.path().join(name), fs::Permissions::from_mode(mode)).unwrap();
    };
    symlink(LOCKCTL, shared.path().join("lockctl")).unwrap();
    write("backup.sh", "#!/bin/sh\necho the disk is full\nexit 3\n", 0o755);
    write(".pgpass", "*:*:shop:app:secret\n", 0o600);
    let line = blocks(&page("run-a-job-once.md"), "crontab")
        .replace("0 2 * * * ", &format!("* * * * * HOME={folder} "))
        .replace("db.example.com", address)
        .replace("/usr/local/bin", folder)
        .replace("/var/log", folder);
    let _hosts = ["one", "two"].map(|host| {
        fs::create_dir(shared.path().join(host)).unwrap();
        write(&format!("{host}/root"), &line, 0o600);
        // crond reads only root's files. With its own /run, it leaves no pid file on this machine.
        let start = format!(
            "mount -t tmpfs run /run && exec busybox crond -f -L /dev/null -c {folder}/{host}"
        );
        let mut crond = Command::new("unshare");
        crond.args((!Uid::effective().is_root()).then_some("--map-root-user"));
        Process::start(crond.args(["--mount", "sh", "-c", &start]))
    });
    let log = || fs::read_to_string(shared.path().join("backup.log")).unwrap_or_default();
    eventually("one host finds that the key has run", async || log().contains("not run again"))
        .await;

    let url = format!("postgres://app:secret@{address}/shop");
    let runs = output_of(&mut lockctl(&url, "runs backup --json", ""));
    let runs: Vec<Value> = serde_json::from_str(&runs).unwrap();
    assert_eq!((&runs[0]["outcome"], &runs[0]["status"]), (&json!("failed"), &json!(3)));
    assert_eq!(runs[0]["key"].as_str().unwrap().split('-').count(), 3, "{runs:?}");
    // A second run is that of the next day.
    assert!(log().matches("the disk is full").count() <= runs.len(), "{}", log());
}

#[test]
fn every_message_on_the_page_for_operators_is_in_the_source() {
    let crates = ["any", "cli", "core", "etcd", "k8s", "redis", "sql", "zk"];
    let sources =
        crates.iter().flat_map(|name| files(&root().join(format!("lock-{name}/src")), "rs"));
    let source: String = sources.map(|path| fs::read_to_string(path).unwrap()).collect();
    let source =
        source.split_whitespace().filter(|word| *word != "\\").collect::<Vec<_>>().join(" ");
    let page = page("troubleshooting.md");
    let cells = page.lines().filter_map(|line| line.strip_prefix("| `")?.split_once("` |"));
    let messages: Vec<&str> = cells.flat_map(|(cell, _)| cell.split("`, `")).collect();
    let missing: Vec<_> = messages.iter().filter(|message| !source.contains(**message)).collect();
    assert!(messages.len() > 100 && missing.is_empty(), "of {}: {missing:?}", messages.len());
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let is_kept = |c: &char| c.is_alphanumeric() || " -_".contains(*c);
        let text = heading.trim_start_matches('#').trim().to_lowercase();
        text.chars().filter(is_kept).collect::<String>().replace(' ', "-")
    };
    let mut broken = Vec::new();
    let in_root = ["README.md", "CHANGELOG.md"].map(|name| root().join(name));
    for path in files(&root().join("docs"), "md").into_iter().chain(in_root) {
        let text = fs::read_to_string(&path).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let text = fs::read_to_string(&target).unwrap_or_default();
            let has_heading =
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            if !target.exists() || !heading.is_empty() && !has_heading {
                broken.push(format!("{path:?}: {link}"));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
