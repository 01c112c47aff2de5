//! Makes a plain `cargo bench` run `lock-bench`, which cannot be a default member of the workspace: the
//! features of its dependencies would then be built into the README's first example.

use std::{env, os::unix::process::CommandExt, process::Command};

fn main() {
    // `cargo test --all-targets` runs this too, but without the flag.
    let (flags, arguments): (Vec<_>, Vec<_>) =
        env::args().skip(1).partition(|word| word == "--bench");
    if !flags.is_empty() {
        let error = Command::new(env!("CARGO"))
            .args(["bench", "-p", "lock-bench", "--"])
            .args(arguments)
            .exec();
        panic!("cannot run cargo: {error}");
    }
}
