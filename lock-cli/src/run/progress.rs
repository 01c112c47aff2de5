//! Tells what `lockctl` is waiting for.

use std::{
    convert::Infallible,
    io::{self, IsTerminal, Write},
    time::Duration,
};

use lock_any::{Client, DistributedLock, Status};
use tokio::time::{sleep, timeout};

use crate::text;

/// Erases its line when it is dropped.
struct Line;

impl Line {
    /// Wrapping is off while it writes, so that a long note cannot leave a second line behind.
    fn set(&self, content: &str) {
        let _ = write!(io::stderr(), "\r\x1b[K\x1b[?7l{}\x1b[?7h", text::plain(content));
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.set("");
    }
}

pub(super) async fn show(client: &Client, name: &str) -> Infallible {
    if io::stderr().is_terminal() {
        show_state(client, name).await
    } else {
        report_failures(client, name).await
    }
}

/// For a log, which should stay empty while all is well.
pub(super) async fn report_failures(client: &Client, name: &str) -> Infallible {
    loop {
        sleep(Duration::from_millis(500)).await;
        if let Some(failure) = client.last_failure() {
            text::complain(&format!("still waiting for {name:?}; last failure: {failure}"));
            sleep(Duration::from_secs(30)).await;
        }
    }
}

async fn show_state(client: &Client, name: &str) -> Infallible {
    sleep(Duration::from_millis(250)).await;
    let line = Line;
    loop {
        let state = match client.last_failure() {
            Some(failure) => failure.to_string(),
            None => {
                let status = client.inspect(name).await;
                status.map_or("the server does not answer".to_owned(), |status| describe(&status))
            }
        };
        line.set(&format!("waiting for {name}: {state}"));
        sleep(Duration::from_secs(1)).await;
    }
}

/// For a wait that has timed out.
pub(super) async fn who_holds(client: &Client, name: &str) -> String {
    match timeout(Duration::from_secs(1), client.inspect(name)).await {
        Ok(Ok(status)) if !status.holders().is_empty() => {
            format!("gave up on lock {name:?}: {}", describe(&status))
        }
        _ => format!("gave up on lock {name:?}, which stayed taken"),
    }
}

fn describe(status: &Status) -> String {
    let Some((holder, others)) = status.holders().split_first() else {
        return "it is free".to_owned();
    };
    let more =
        if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    let note = holder.metadata().map_or(String::new(), |note| format!(" ({note})"));
    format!(
        "{} waiting, held by {}{more}{note}",
        status.waiting(),
        holder.client().unwrap_or("a foreign client")
    )
}
