//! `lockctl`, `flock` for a fleet, as a library. It is for building `lockctl` with further backends:
//!
//! ```no_run
//! # use lock_core::driver::MemoryBackend as MyBackend;
//! fn main() -> std::process::ExitCode {
//!     lock_any::register(MyBackend).expect("the scheme is free");
//!     lock_cli::main()
//! }
//! ```

mod arguments;
mod doctor;
mod failure;
mod help;
mod inspect;
mod run;
mod runs;
mod runtime;
mod text;
mod warnings;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use lock_any::{Client, Config, LockAdmin};

use crate::{
    arguments::{Action, Arguments},
    failure::Failure,
    runtime::block_on,
};

/// Runs `lockctl` on the process's arguments, with whatever backends have been registered.
///
/// Call it from `main` before any thread or runtime is started. `lockctl run` takes the process's
/// signals, and starts the program again for its helper processes.
pub fn main() -> ExitCode {
    let command = || help::with_examples(Arguments::command());
    let arguments = Arguments::from_arg_matches(&command().get_matches());
    let Arguments { url, action } = arguments.unwrap_or_else(|error| error.exit());
    warnings::print_from_now_on();
    let config = || config(url.as_deref());
    let outcome = match action {
        Action::Run(job) => config().and_then(|config| run::run(&config, &job)),
        Action::Cron(cron) => config().and_then(|config| run::cron(&config, &cron)),
        Action::Runs { name, json } => {
            look(config(), async |client| runs::show(client, &name, json).await)
        }
        Action::Acquire { claim, keep_for } => {
            config().and_then(|config| run::acquire(&config, &claim, keep_for))
        }
        Action::Extend { name, token, keep_for } => {
            query(config(), async |client| inspect::extend(client, &name, token, keep_for).await)
        }
        Action::Watch { name, json } => {
            look(config(), async |client| inspect::watch(client, &name, json).await)
        }
        Action::Status { name, json } => {
            look(config(), async |client| inspect::status(client, &name, json).await)
        }
        Action::List { prefix, json } => {
            look(config(), async |client| inspect::list(client, &prefix, json).await)
        }
        Action::Release { name, token } => {
            query(config(), async |client| inspect::release(client, &name, token).await)
        }
        Action::Doctor => query(config(), doctor::doctor),
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "lockctl", &mut script);
            text::print(&String::from_utf8_lossy(&script)).map(|_| 0).map_err(Failure::from)
        }
        Action::Man => {
            let printed = help::man_page(command()).and_then(|page| text::print(&page));
            printed.map(|_| 0).map_err(Failure::from)
        }
        Action::Launch { reports, command } => run::launch(reports, &command),
        Action::Supervise { deadlines, reports, command } => {
            run::supervise(deadlines, reports, &command)
        }
    };
    ExitCode::from(outcome.unwrap_or_else(Failure::report))
}

fn config(url: Option<&str>) -> Result<Config, Failure> {
    let url = url.filter(|url| !url.trim().is_empty()).ok_or_else(|| {
        Failure::usage("no server is given, and a lock without one would exclude nobody; use --url or set LOCK_URL")
    })?;
    let config: Config = url.parse()?;
    if config.to_string().split(' ').any(|url| url == "memory://") {
        return Err(Failure::usage(
            "memory:// lives inside one process, so it would exclude nobody; name a server, such as redis://localhost",
        ));
    }
    Ok(config)
}

/// Connects, and prints what `ask` returns.
fn query(
    config: Result<Config, Failure>,
    ask: impl AsyncFnOnce(&Client) -> Result<String, Failure>,
) -> Result<u8, Failure> {
    block_on(async { print_answer(config?.connect_now().await?, ask).await })
}

/// As [`query`], with only the right to read.
fn look(
    config: Result<Config, Failure>,
    ask: impl AsyncFnOnce(&Client) -> Result<String, Failure>,
) -> Result<u8, Failure> {
    block_on(async { print_answer(config?.connect_read_only().await?, ask).await })
}

async fn print_answer(
    client: Client,
    ask: impl AsyncFnOnce(&Client) -> Result<String, Failure>,
) -> Result<u8, Failure> {
    let answer = ask(&client).await;
    let _ = client.close().await;
    text::print(&answer?)?;
    Ok(0)
}
