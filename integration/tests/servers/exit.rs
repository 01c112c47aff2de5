//! A program that drops its blocking guard and ends at once has released the lock.

use std::{env, process, sync::OnceLock};

use lock_any::blocking;
use lock_testkit::{Backend, support::output_of};

const URL: &str = "LOCK_TEST_EXIT_URL";

/// Stands for a `main` that returns: `program` has dropped its locals, and no thread is waited for.
fn as_main(program: fn(&str)) {
    // Without the parent's environment there is nothing to lock.
    if let Ok(url) = env::var(URL) {
        program(&url);
        process::exit(0);
    }
}

#[test]
#[ignore = "the other tests run this as a process of its own"]
fn program_with_a_local_client() {
    as_main(|url| {
        let locks = blocking::connect(url).unwrap();
        let guard = locks.lock("a").unwrap();
        println!("granted {}", guard.token());
    });
}

#[test]
#[ignore = "the other tests run this as a process of its own"]
fn program_with_a_static_client() {
    static LOCKS: OnceLock<blocking::Client> = OnceLock::new();
    as_main(|url| {
        let guard = LOCKS.get_or_init(|| blocking::connect(url).unwrap()).lock("a").unwrap();
        println!("granted {}", guard.token());
    });
}

fn lock_is_free_after(program: &str, backend: Backend) {
    let url = crate::shared(backend).url("");
    let next = blocking::connect(&url).unwrap();
    // A release that nothing waits for races with the exit, and sometimes wins.
    for _ in 0..8 {
        let mut command = process::Command::new(env::current_exe().unwrap());
        command.args(["--exact", program, "--ignored", "--nocapture"]).env(URL, &url);
        assert!(output_of(&mut command).contains("granted"));
        next.try_lock("a").unwrap().expect("it is still taken").release().unwrap();
    }
}

macro_rules! on {
    ($module:ident, $backend:ident) => {
        mod $module {
            use super::{Backend, lock_is_free_after};

            #[test]
            fn lock_is_free_once_a_program_has_dropped_its_client_and_ended() {
                lock_is_free_after("exit::program_with_a_local_client", Backend::$backend);
            }

            #[test]
            fn lock_is_free_once_a_program_with_a_static_client_has_ended() {
                lock_is_free_after("exit::program_with_a_static_client", Backend::$backend);
            }
        }
    };
}

on!(zookeeper, ZooKeeper);
on!(redis, Redis);
on!(etcd, Etcd);
