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

fn survives(backend: &str) {
    let (passed, report) = torture(&format!("--backend {backend} --seed 3 --duration 15s"));
    assert!(
        passed && report.contains("violations: 0") && !report.contains("faults: 0"),
        "{report}"
    );
}

fn is_caught(defect: &str, violation: &str) {
    let (passed, report) =
        torture(&format!("--backend redis --seed 1 --duration 4m --broken {defect}"));
    assert!(!passed && report.contains(violation), "{report}");
}

#[test]
fn zookeeper_survives() {
    survives("zk");
}

#[test]
fn redis_survives() {
    survives("redis");
}

#[test]
fn etcd_survives() {
    survives("etcd");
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
