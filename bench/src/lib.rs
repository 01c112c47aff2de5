//! Compares lock-any's backends with each other, with other locks and with the textbook recipes.

mod chart;
mod contenders;
mod harness;
mod options;
mod plan;
mod report;
mod stage;
mod target;
mod workload;

use std::{env, fs, os::unix::process::CommandExt, path::Path, process::Command};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::{harness::Harness, options::Options};

/// Runs what criterion's arguments select, prints the tables, and writes the JSON and the charts.
pub fn main() {
    // Ten samples of every slow peer would take an hour, and criterion takes this only as a flag.
    if !env::args()
        .any(|argument| ["--quick", "--sample-size"].iter().any(|flag| argument.starts_with(flag)))
    {
        let error = Command::new(env::current_exe().unwrap())
            .args(env::args().skip(1))
            .arg("--quick")
            .exec();
        panic!("cannot restart the benchmark: {error}");
    }
    let options = Options::from_env().unwrap_or_else(|problem| {
        eprintln!("{problem}");
        std::process::exit(2)
    });
    // Hundreds of clients need as many sockets, here and in the servers that inherit this.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let mut harness = Harness::new();
    plan::run(&mut harness, &options);
    let rows = harness.finish();
    if rows.is_empty() {
        return;
    }
    print!("{}", report::tables(&rows));
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("target").join("lock-bench");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("results.json"), serde_json::to_string_pretty(&rows).unwrap()).unwrap();
    chart::draw_all(&folder, &rows).unwrap();
    println!("\nThe JSON and the charts are in {}", folder.display());
}
