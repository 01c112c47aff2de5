use std::{fs, process::Command};

use futures_util::future::join_all;
use lock_any::{DistributedLock, DistributedLockExt, ErrorKind, Request};
use lock_testkit::{Backend, Servers, Setup, eventually, granted, queued, soon};

use super::both_servers::{self, refusal, sql};
use crate::common::{connect, kit};

fn setup() -> Setup {
    Setup::new(Backend::Postgres)
}

/// What a server has logged so far.
fn log_of(kit: &lock_testkit::Kit, server: usize) -> String {
    fs::read_to_string(kit.servers().home(server).join("log")).unwrap()
}

/// Makes a trigger that runs `body` before each `event`.
fn trigger(event: &str, body: &str) -> String {
    format!(
        "CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body} RETURN NEW; END $$;
         CREATE TRIGGER meddle BEFORE {event} ON lock_any FOR EACH ROW EXECUTE FUNCTION meddle()"
    )
}

#[test]
fn table_is_made_on_first_use_and_empties_again() {
    kit(setup()).run(async |kit| {
        super::twenty_clients_make_the_table_at_once(kit).await;
        sql(kit, "DROP TABLE lock_any");
        super::names_used_once_and_dead_clients_leave_nothing(kit, 500, |text| sql(kit, text))
            .await;
    });
}

#[test]
fn user_needs_only_row_rights_and_survives_an_administrator() {
    kit(setup()).run(async |kit| {
        sql(kit, "CREATE USER app PASSWORD 'secret'; REVOKE CREATE ON SCHEMA public FROM PUBLIC");
        both_servers::error_leads_to_the_statements_and_row_rights_are_enough(kit, "app").await;
        let kill = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'";
        let change = "ALTER USER app PASSWORD 'new'";
        both_servers::lock_outlives_a_new_password_and_killed_connections(kit, change, || {
            drop(sql(kit, kill))
        })
        .await;
    });
}

#[test]
fn odd_defaults_change_nothing() {
    let odd = "timezone = 'Pacific/Kiritimati'\ndefault_transaction_isolation = serializable\n\
               standard_conforming_strings = off\nsynchronous_commit = off\nwal_writer_delay = 10s";
    kit(setup().config(odd)).run(async |kit| {
        both_servers::similar_names_stay_apart_and_tokens_rise(kit).await;
        both_servers::lock_outlives_a_crash_of_the_server(kit).await;
    });
}

#[test]
fn insert_that_commits_out_of_order_still_gets_the_higher_token() {
    kit(setup()).run(async |kit| {
        let wait = "WHILE NOT EXISTS (SELECT FROM go_on) LOOP PERFORM pg_sleep(0.05); END LOOP;";
        let stall = trigger("INSERT", &format!("IF NEW.value LIKE '%slow%' THEN {wait} END IF;"));
        let (stall, go_on) =
            (format!("CREATE TABLE go_on (); {stall}"), "INSERT INTO go_on SELECT");
        let is_stalled = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        both_servers::insert_that_stalls_gets_a_token_above_those_that_overtook_it(
            kit, &stall, is_stalled, go_on,
        )
        .await;
    });
}

#[test]
fn deadlock_and_serialization_errors_are_retried() {
    kit(setup()).run(async |kit| {
        let fail = "CASE nextval('tries') % 4 WHEN 0 THEN RAISE deadlock_detected;
                    WHEN 2 THEN RAISE serialization_failure; ELSE END CASE;";
        both_servers::deadlocks_are_retried(
            kit,
            &format!("CREATE SEQUENCE tries; {}", trigger("UPDATE", fail)),
        )
        .await;
    });
}

#[test]
fn no_statement_is_compiled() {
    kit(setup()).run(async |kit| {
        let _guard = kit.client("").await.lock("a").await.unwrap();
        let others = "backend_type = 'client backend' AND pid <> pg_backend_pid()";
        let pids = sql(kit, &format!("SELECT pid FROM pg_stat_activity WHERE {others}"));
        assert!(pids.lines().count() >= 2, "{pids}");
        for pid in pids.lines() {
            let libraries = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
            assert!(!libraries.contains("llvmjit"));
        }
    });
}

#[test]
fn replica_is_refused_or_skipped() {
    kit(setup()).run(async |kit| {
        let standby = Servers::start(Backend::Postgres);
        standby.kill(0);
        fs::write(standby.home(0).join("data/standby.signal"), "").unwrap();
        standby.launch(0);
        standby.wait_until_serving();
        refusal(kit, standby.url(), ErrorKind::Unavailable, "read-only replica").await;
        let both = kit.url("").replace('@', &format!("@{},", standby.addresses()[0]));
        for _ in 0..8 {
            kit.connect(both.clone())
                .await
                .unwrap()
                .lock("a")
                .await
                .unwrap()
                .release()
                .await
                .unwrap();
        }
    });
}

#[test]
fn urls_of_psql_reach_the_same_lock() {
    kit(setup().config("fsync = off")).run(async |kit| {
        let (address, home) = (&kit.servers().addresses()[0], kit.servers().home(0).display().to_string());
        let port = address.split_once(':').unwrap().1;
        let client = connect(&kit.servers().url()).await.unwrap();
        assert!(client.warnings()[0].contains("fsync is off"));
        let _holder = client.lock("a").await.unwrap();
        for url in [
            format!("postgresql:///postgres?host={home}&port={port}&user=admin"),
            format!("postgresql://admin@{}:{port}/postgres", home.replace('/', "%2F")),
            format!("postgresql://?host=127.0.0.1&port={port}&user=admin&dbname=postgres"),
            format!("postgres://admin@db.invalid:{port}/postgres?hostaddr=127.0.0.1&connect_timeout=10"),
            format!("postgres://admin:@{address}/postgres?options=-c%20search_path%3Dpublic&application_name=a"),
            format!("postgres://admin@{address}/postgres?sslmode=disable&target_session_attrs=read-write"),
            format!("postgres://admin@{address}/postgres?table=public.lock_any"),
            format!("postgresql://admin@{address}/postgres?schema=public&pgbouncer=true&connection_limit=1"),
            format!("postgresql+psycopg2://admin@{address}/postgres?gssencmode=disable"),
            format!("postgresql+psycopg_async://admin@{address}/postgres?ssl=false"),
            format!("jdbc:postgresql://{address}/postgres?user=admin&ApplicationName=a&currentSchema=b"),
        ] {
            assert!(kit.connect(url.clone()).await.unwrap().try_lock("a").await.unwrap().is_none(), "{url}");
        }
        sql(kit, "CREATE SCHEMA \"Shop\"");
        kit.connect(format!("{}?schema=Shop&table=own", kit.servers().url())).await.unwrap();
        assert_eq!(sql(kit, "SELECT schemaname FROM pg_tables WHERE tablename = 'own'"), "Shop");
        let other_table = kit.connect(format!("{}?table=order", kit.servers().url())).await.unwrap();
        assert!(other_table.try_lock("a").await.unwrap().is_some());
        for (end, cause) in [("/nothing", "does not exist"), ("?table=a;b", "is no table"), ("?sslmode=on", "no sslmode")] {
            refusal(kit, format!("postgres://admin:secret@{address}{end}"), ErrorKind::InvalidInput, cause).await;
        }
    });
}

#[test]
fn migration_that_rewrites_the_table_hides_no_holder_and_fails_no_request() {
    kit(setup().config("default_transaction_isolation = serializable")).run(async |kit| {
        let client = connect(&kit.servers().url()).await.unwrap();
        let holder = client.lock("a").await.unwrap();
        assert_eq!(client.inspect("a").await.unwrap().holders().len(), 1);
        let watching = tokio::spawn({
            let client = client.clone();
            async move { while !client.inspect("a").await.unwrap().holders().is_empty() {} }
        });
        sql(
            kit,
            "BEGIN; ALTER TABLE lock_any ALTER version TYPE numeric; SELECT pg_sleep(0.5); COMMIT",
        );
        sql(kit, "ALTER TABLE lock_any ALTER version TYPE bigint, ADD extra serial");
        client.lock("b").await.unwrap().release().await.unwrap();
        assert!(!watching.is_finished() && holder.is_held());
        holder.release().await.unwrap();
        soon(watching).await.unwrap();
    });
}

#[test]
fn statements_are_prepared_unless_a_pooler_is_on_the_way() {
    for (backend, server, is_direct) in
        [(Backend::Postgres, 0, true), (Backend::PgBouncer, 1, false)]
    {
        kit(Setup::new(backend).config("log_statement = all")).run(async |kit| {
            let client = connect(&kit.servers().url()).await.unwrap();
            for _ in 0..3 {
                client.lock("a").await.unwrap().release().await.unwrap();
            }
            let log = log_of(kit, server);
            assert!(log.contains("DELETE FROM"));
            assert_eq!([log.contains("PREPARE "), log.contains("EXECUTE ")], [is_direct; 2]);
        });
    }
}

fn advisory_locks(kit: &lock_testkit::Kit, server: usize, condition: &str) -> String {
    let count =
        format!("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND {condition}");
    kit.servers().cli(server, &[&count])
}

#[test]
fn waiter_blocks_on_the_holders_signal_also_through_a_proxy() {
    kit(setup()).run(async |kit| {
        let (far, _proxy) = kit.proxied();
        for kit in [kit, &far] {
            both_servers::waiters_block_on_signals_and_leave_none(
                kit,
                || advisory_locks(kit, 0, "mode = 'ExclusiveLock'") != "0",
                "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'advisory'",
                "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'",
            )
            .await;
        }
        let log = log_of(kit, 0);
        assert!(!log.contains("ERROR") && !log.contains("WARNING"), "{log}");
    });
}

/// The other server processes restart too, and the server's start time stays the same.
#[test]
fn crash_of_one_server_process_undoes_no_edit_and_leaves_no_name_taken() {
    kit(setup().config("wal_writer_delay = 10s")).run(async |kit| {
        let (one, other) = (kit.client("ttl=1h").await, kit.client("ttl=1h").await);
        let queue = || sql(kit, "SELECT version, value FROM lock_any WHERE name LIKE '%/locks/a'");
        let (holder, free) = (one.lock("a").await.unwrap(), kit.client("").await);
        let lazily_released = free.lock("b").await.unwrap();
        let waiter = queued(&other, Request::new("a")).await;
        waiter.abort();
        eventually("the waiter has left", async || queue().lines().count() == 3).await;
        let before = queue();
        lazily_released.release().await.unwrap();
        let pid =
            sql(kit, "SELECT min(pid) FROM pg_stat_activity WHERE application_name = 'lock-any'");
        lock_testkit::support::output_of(Command::new("kill").args(["-KILL", &pid]));
        let has_recovered = async || log_of(kit, 0).matches("ready to accept").count() == 2;
        eventually("the server has recovered", has_recovered).await;
        assert_eq!(queue(), before);
        soon(other.lock("b")).await.unwrap().release().await.unwrap();
        holder.release().await.unwrap();
    });
}

#[test]
fn client_with_many_names_takes_only_its_share_of_the_lock_table() {
    kit(setup()).run(async |kit| {
        let (client, mut guards) = (kit.client("").await, Vec::new());
        for name in 0..100 {
            guards.push(client.lock(&name.to_string()).await.unwrap());
        }
        assert_eq!(advisory_locks(kit, 0, "true"), "64");
    });
}

/// It would stay on a connection that others use.
#[test]
fn no_signal_is_raised_behind_a_pooler() {
    kit(Setup::new(Backend::PgBouncer).config("log_statement = all")).run(async |kit| {
        let (one, other) = (kit.client("").await, kit.client("").await);
        let holder = one.lock("a").await.unwrap();
        let waiter = queued(&other, Request::new("a")).await;
        assert_eq!(advisory_locks(kit, 1, "true"), "0");
        holder.release().await.unwrap();
        granted(waiter).await.release().await.unwrap();
        assert!(!log_of(kit, 1).contains("pg_advisory_xact_lock_shared"));
    });
}

#[test]
fn role_that_may_not_use_advisory_locks_or_plpgsql_polls() {
    for right in ["EXECUTE ON FUNCTION pg_try_advisory_lock(bigint)", "USAGE ON LANGUAGE plpgsql"] {
        kit(setup()).run(async |kit| {
            kit.client("").await;
            let grant = "CREATE USER app PASSWORD 'secret'; GRANT ALL ON lock_any TO app";
            sql(kit, &format!("{grant}; REVOKE {right} FROM PUBLIC"));
            let as_app = || kit.connect(kit.url("").replace("admin@", "app:secret@"));
            let holder = as_app().await.unwrap().lock("a").await.unwrap();
            let waiter = queued(&as_app().await.unwrap(), Request::new("a")).await;
            holder.release().await.unwrap();
            granted(waiter).await.release().await.unwrap();
        });
    }
}

#[test]
fn each_sslmode_checks_what_it_says() {
    let ours = std::sync::Arc::new(lock_testkit::support::Certificates::generate());
    kit(setup().tls(ours.clone(), false)).run(async |kit| {
        let modes = ["disable", "prefer", "require", "verify-ca", "verify-full"];
        both_servers::each_ssl_mode_checks_what_it_says(
            kit,
            &ours,
            ("sslmode", modes),
            "sslrootcert",
        )
        .await;
    });
    kit(setup().tls(ours.clone(), true)).run(async |kit| {
        refusal(kit, kit.url(""), ErrorKind::PermissionDenied, "client certificate").await;
        let [cert, key] =
            ["client.crt", "client.key"].map(|file| ours.file(file).display().to_string());
        kit.client(&format!("sslcert={cert}&sslkey={key}")).await;
    });
}

#[test]
fn certificate_of_version_1_is_taken_unless_it_is_to_be_verified() {
    let ours = std::sync::Arc::new(lock_testkit::support::Certificates::generate_version_1());
    kit(setup().tls(ours.clone(), false)).run(async |kit| {
        for settings in ["", "sslmode=require", "ssl=true&ssl_max_protocol_version=TLSv1.2"] {
            kit.client(settings).await.lock("a").await.unwrap().release().await.unwrap();
        }
        let verified = kit.url(&format!("sslrootcert={}", ours.file("ca.crt").display()));
        refusal(kit, verified, ErrorKind::Unavailable, "X.509 version 1").await;
        let jdbc = kit.url("ssl=true").replace("postgres://", "jdbc:postgresql://");
        refusal(kit, jdbc, ErrorKind::Unavailable, "TLS handshake failed").await;
    });
}

#[test]
fn stalled_server_gets_no_further_processes_and_keeps_none() {
    let lock_table = "BEGIN; LOCK lock_any; PREPARE TRANSACTION 'stall'";
    let stalls: [&[&str]; 2] = [
        &[lock_table],
        &["ALTER SYSTEM SET synchronous_standby_names = 'absent'", "SELECT pg_reload_conf()"],
    ];
    for stall in stalls {
        kit(setup().config("max_prepared_transactions = 1")).run(async |kit| {
            let clients = join_all([(); 2].map(|()| kit.client("ttl=2s&request_timeout=8s"))).await;
            let waits = Vec::from_iter(clients.iter().cloned().map(|client| {
                tokio::spawn(
                    async move { (client.lock("a").await, std::future::pending::<()>().await) },
                )
            }));
            stall.iter().for_each(|statement| drop(sql(kit, statement)));
            let processes = || -> usize {
                let count =
                    "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'lock-any'";
                sql(kit, count).parse().unwrap()
            };
            let given_up = || log_of(kit, 0).matches("canceling").count();
            eventually("requests have been given up", async || given_up() >= 12).await;
            eventually("each client has two for each of two sessions", async || processes() <= 8)
                .await;
            waits.iter().for_each(tokio::task::JoinHandle::abort);
            join_all(clients.iter().map(|client| client.close())).await;
            eventually("no process is left", async || processes() == 0).await;
        });
    }
}

#[test]
fn row_with_a_bad_time_harms_no_other() {
    kit(setup()).run(async |kit| {
        let client = kit.client("").await;
        let _holder = client.lock("a").await.unwrap();
        sql(
            kit,
            &format!("INSERT INTO lock_any VALUES ('{}/locks/b', -1, -1, '')", kit.namespace()),
        );
        assert_eq!(client.list("").await.unwrap(), ["a", "b"]);
    });
}
