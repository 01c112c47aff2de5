//! `lockctl`: `flock` for a fleet.

mod arguments;
mod failure;
mod inspect;
mod run;
mod text;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use lock_any::{Client, Config, LockAdmin};

use crate::{
    arguments::{Action, Arguments},
    failure::Failure,
};

fn main() -> ExitCode {
    let Arguments { url, action } = Arguments::parse();
    let config = || config(url.as_deref());
    let outcome = match action {
        Action::Run(job) => config().and_then(|config| run::run(&config, &job)),
        Action::Status { name, json } => {
            query(config(), async |client| inspect::status(client, &name, json).await)
        }
        Action::List { prefix, json } => {
            query(config(), async |client| inspect::list(client, &prefix, json).await)
        }
        Action::Release { name, token } => {
            query(config(), async |client| inspect::release(client, &name, token).await)
        }
        Action::Doctor => query(config(), inspect::doctor),
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "lockctl", &mut script);
            text::print(&String::from_utf8_lossy(&script)).map(|()| 0)
        }
        Action::Launch { command } => Err(run::launch(&command)),
        Action::Supervise { group } => Ok(run::supervise(group)),
    };
    ExitCode::from(outcome.unwrap_or_else(Failure::report))
}

fn config(url: Option<&str>) -> Result<Config, Failure> {
    let url = url.filter(|url| !url.trim().is_empty()).ok_or_else(|| {
        Failure::usage("no server is given, and a lock without one would exclude nobody; use --url or set LOCK_URL")
    })?;
    let config: Config = url.parse()?;
    if config.to_string() == "memory://" {
        return Err(Failure::usage(
            "memory:// lives inside one process, so it would exclude nobody; use zk://, redis:// or etcd://",
        ));
    }
    Ok(config)
}

fn block_on<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // Dropping it would wait for a name lookup that hangs.
    runtime.shutdown_background();
    outcome
}

/// Connects, and prints what `ask` returns.
fn query(
    config: Result<Config, Failure>,
    ask: impl AsyncFnOnce(&Client) -> Result<String, Failure>,
) -> Result<u8, Failure> {
    block_on(async {
        let client = config?.connect().await?;
        let answer = ask(&client).await;
        let _ = client.close().await;
        text::print(&answer?).map(|()| 0)
    })
}
