use lock_any::{DistributedLockExt, ErrorKind};
use lock_testkit::{Backend, Kit, Setup, soon};

use super::both_servers::{self, refusal, sql};
use crate::common::{connect, kit};

fn setup() -> Setup {
    Setup::new(Backend::MySql)
}

/// Makes a trigger that runs `body` before each `event`.
fn trigger(event: &str, body: &str) -> String {
    format!(
        "DELIMITER //\nCREATE TRIGGER meddle BEFORE {event} ON lock_any FOR EACH ROW BEGIN {body} END//"
    )
}

fn kill_connections_of_app(kit: &Kit) {
    for id in
        sql(kit, "SELECT id FROM information_schema.processlist WHERE user = 'app' AND db = 'shop'")
            .lines()
    {
        sql(kit, &format!("KILL {id}"));
    }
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
        let app = "app@'127.0.0.1'";
        sql(kit, &format!("CREATE USER {app} IDENTIFIED BY 'secret'; CREATE TABLE stock (n INT); GRANT SELECT ON stock TO {app}"));
        both_servers::error_leads_to_the_statements_and_row_rights_are_enough(kit, app).await;
        lock_testkit::eventually("its clients have gone", async || {
            sql(kit, "SELECT count(*) FROM information_schema.processlist WHERE user = 'app'") == "0"
        })
        .await;
        let change = format!("ALTER USER {app} IDENTIFIED BY 'new'");
        both_servers::lock_outlives_a_new_password_and_killed_connections(kit, &change, || kill_connections_of_app(kit)).await;
    });
}

#[test]
fn odd_defaults_change_nothing() {
    let odd = [
        "--default-time-zone=+13:00",
        "--transaction-isolation=READ-UNCOMMITTED",
        "--autocommit=0",
        "--completion-type=CHAIN",
        "--sql-mode=ANSI,NO_BACKSLASH_ESCAPES",
        "--character-set-server=utf8mb4",
        "--collation-server=utf8mb4_general_ci",
    ];
    kit(odd.into_iter().fold(setup(), Setup::config)).run(async |kit| {
        sql(kit, "SET GLOBAL sql_select_limit = 1");
        both_servers::similar_names_stay_apart_and_tokens_rise(kit).await;
        both_servers::lock_outlives_a_crash_of_the_server(kit).await;
    });
}

#[test]
fn insert_that_commits_out_of_order_still_gets_the_higher_token() {
    kit(setup()).run(async |kit| {
        // A variable is the signal, since reading a table from a trigger would lock it.
        let wait = "WHILE @@global.net_retry_count <> 77 DO DO SLEEP(0.05); END WHILE;";
        let stall = trigger("INSERT", &format!("IF NEW.value LIKE '%slow%' THEN {wait} END IF;"));
        let go_on = "SET GLOBAL net_retry_count = 77";
        let is_stalled =
            "SELECT count(*) FROM information_schema.processlist WHERE state = 'User sleep'";
        both_servers::insert_that_stalls_gets_a_token_above_those_that_overtook_it(
            kit, &stall, is_stalled, go_on,
        )
        .await;
    });
}

#[test]
fn deadlock_errors_are_retried() {
    kit(setup()).run(async |kit| {
        let fail =
            "IF UUID_SHORT() % 4 = 0 THEN SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213; END IF;";
        both_servers::deadlocks_are_retried(kit, &trigger("INSERT", fail)).await;
    });
}

#[test]
fn urls_reach_the_same_lock_and_a_replica_is_refused() {
    kit(setup().config("--innodb-flush-log-at-trx-commit=2")).run(async |kit| {
        let (address, home) =
            (&kit.servers().addresses()[0], kit.servers().home(0).display().to_string());
        let client = connect(&kit.servers().url()).await.unwrap();
        assert!(client.warnings()[0].contains("innodb_flush_log_at_trx_commit"));
        let _holder = client.lock("a").await.unwrap();
        sql(kit, "CREATE USER local@localhost; GRANT ALL ON shop.* TO local@localhost");
        for url in [
            format!("mariadb://admin:@{address}/shop?charset=utf8mb4&ssl-mode=DISABLED"),
            format!("mysql2://admin@{address}/shop?encoding=utf8mb4&pool=5&reconnect=true"),
            format!("mysql://admin@tcp({address})/shop?parseTime=true&loc=UTC"),
            format!("mysql+pymysql://admin@{address}/shop?charset=utf8mb4"),
            format!(
                "jdbc:mysql://{address}/shop?user=admin&useSSL=false&allowPublicKeyRetrieval=true"
            ),
            format!("mysql://admin@{address}?table=shop.lock_any"),
            format!("mysql://local@localhost/shop?socket={home}/socket"),
            format!("mysql://local@{}%2Fsocket/shop", home.replace('/', "%2F")),
        ] {
            assert!(
                kit.connect(url.clone()).await.unwrap().try_lock("a").await.unwrap().is_none(),
                "{url}"
            );
        }
        for (end, cause) in [("/nothing", "Unknown database"), ("", "name one database")] {
            refusal(kit, format!("mysql://admin@{address}{end}"), ErrorKind::InvalidInput, cause)
                .await;
        }

        sql(kit, "SET GLOBAL read_only = 1");
        refusal(kit, kit.url(""), ErrorKind::Unavailable, "read-only replica").await;
        sql(kit, "SET GLOBAL read_only = 0");
        soon(client.lock("b")).await.unwrap().release().await.unwrap();
    });
}

#[test]
fn each_ssl_mode_checks_what_it_says() {
    let ours = std::sync::Arc::new(lock_testkit::support::Certificates::generate());
    kit(setup().tls(ours.clone(), false)).run(async |kit| {
        sql(kit, "ALTER USER admin@'127.0.0.1' REQUIRE SSL");
        let modes = ["DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY"];
        both_servers::each_ssl_mode_checks_what_it_says(kit, &ours, ("ssl-mode", modes), "ssl-ca")
            .await;
    });
}

#[test]
fn certificate_of_version_1_is_named() {
    let ours = std::sync::Arc::new(lock_testkit::support::Certificates::generate_version_1());
    kit(setup().tls(ours, false)).run(async |kit| {
        refusal(kit, kit.url(""), ErrorKind::Unavailable, "X.509 version 1").await;
    });
}

#[test]
fn waiter_blocks_on_the_holders_signal() {
    kit(setup()).run(async |kit| {
        let names = std::cell::RefCell::new(Vec::new());
        let is_any_raised = || {
            let queues = sql(kit, "SELECT value FROM lock_any WHERE name LIKE '%/locks/%'");
            let ids = queues.split("\\n").filter_map(|line| Some(line.split_once(" x ")?.0));
            let names = &mut *names.borrow_mut();
            names.extend(ids.map(|id| format!("IS_FREE_LOCK('lock-any:{id}')")));
            sql(kit, &format!("SELECT {}", names.join(" AND "))) == "0"
        };
        let count = "SELECT count(*) FROM information_schema.processlist WHERE state =";
        let [blocked, looking] =
            ["User lock", "User sleep"].map(|state| format!("{count} '{state}'"));
        both_servers::waiters_block_on_signals_and_leave_none(
            kit,
            is_any_raised,
            &blocked,
            &looking,
        )
        .await;
    });
}
