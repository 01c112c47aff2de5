//! A process that forks while it holds a lock.

use std::{env, process};

use fork::Fork;
use lock_any::{ErrorKind, Health, Loss, blocking};
use lock_testkit::{Backend, support::output_of};

const URL: &str = "LOCK_TEST_FORK_URL";

#[test]
#[ignore = "the other test runs this as a process of its own"]
fn program() {
    let Ok(url) = env::var(URL) else { return };
    let locks = blocking::connect(&url).unwrap();
    let guard = locks.lock("a").unwrap();
    let Fork::Parent(child) = fork::fork().unwrap() else {
        assert!(!guard.is_held() && guard.valid_for().is_zero());
        assert_eq!((guard.lost(), locks.health()), (Loss::Closed, Health::Closed));
        let error = locks.lock("b").unwrap_err();
        assert!(error.kind() == ErrorKind::Closed && error.to_string().contains("fork"), "{error}");
        drop((guard, locks));

        let own = blocking::connect(&url).unwrap();
        assert!(own.try_lock("a").unwrap().is_none());
        let _guard = own.lock("b").unwrap();
        let holder = own.inspect("b").unwrap().holders()[0].clone();
        assert!(holder.client().unwrap().ends_with(&format!(":{}", process::id())));
        println!("the child is done");
        process::exit(0);
    };
    fork::waitpid(child).unwrap();
    guard.release().unwrap();
}

#[test]
fn child_holds_nothing_and_leaves_the_parents_lock_alone() {
    let mut command = process::Command::new(env::current_exe().unwrap());
    command.args(["--exact", "forks::program", "--ignored", "--nocapture"]);
    let output = output_of(command.env(URL, crate::shared(Backend::Redis).url("")));
    assert!(output.contains("the child is done"), "{output}");
}
