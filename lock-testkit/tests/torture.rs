//! Short torture runs, and proof that the checker catches a broken lock.

use std::process::Command;

/// Returns whether the run found nothing wrong, and its report.
fn torture(arguments: &str) -> (bool, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_torture")).args(arguments.split(' ')).output().unwrap();
    let (report, errors) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(errors.is_empty(), "{errors}");
    (output.status.success(), report.into_owned())
}

/// The number that the report gives for `label`.
fn figure(report: &str, label: &str) -> u64 {
    let line = report.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix(": "));
    line.and_then(|line| line.split(' ').next()?.parse().ok()).expect(report)
}

fn survives(backend: &str) {
    let (passed, report) = torture(&format!("--backend {backend} --seed 3 --faults 30"));
    assert!(passed && figure(&report, "violations") == 0, "{report}");
    assert!(figure(&report, "faults") == 30 && figure(&report, "grants") > 0, "{report}");
}

fn is_caught(defect: &str, violation: &str) {
    let (passed, report) =
        torture(&format!("--backend redis --seed 1 --duration 4m --broken {defect}"));
    assert!(!passed && report.contains(violation), "{report}");
}

mod long {
    use super::*;

    #[test]
    fn zookeeper_survives() {
        survives("zk");
    }

    #[test]
    fn redis_survives() {
        survives("redis");
    }

    #[test]
    fn redis_sentinel_survives() {
        survives("sentinel");
    }

    #[test]
    fn redis_cluster_survives() {
        survives("cluster");
    }

    #[test]
    fn etcd_survives() {
        survives("etcd");
    }

    #[test]
    fn postgres_survives() {
        survives("postgres");
    }

    #[test]
    fn mysql_survives() {
        survives("mysql");
    }

    #[test]
    fn sqlite_survives() {
        survives("sqlite");
    }

    mod kubernetes {
        #[test]
        fn survives() {
            crate::survives("k8s");
        }
    }

    #[test]
    fn lock_that_signals_loss_late_is_caught() {
        is_caught("late-loss", "overlap:");
    }

    #[test]
    fn lock_that_skips_the_owner_check_is_caught() {
        is_caught("no-owner-check", "overlap:");
    }

    #[test]
    fn lock_that_reuses_tokens_is_caught() {
        is_caught("reused-tokens", "token order:");
    }
}
