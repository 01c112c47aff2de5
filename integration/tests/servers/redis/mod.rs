//! What is particular to one Redis server.

mod deployments;
mod hosted;
mod uncontended;

use lock_testkit::Kit;

/// Runs a command, in which `NS` stands for the test's namespace.
fn cli(kit: &Kit, command: &str) -> String {
    let command = command.replace("NS", kit.namespace());
    kit.servers().cli(0, &command.split_whitespace().collect::<Vec<_>>())
}
