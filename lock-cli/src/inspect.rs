//! The commands that look at locks. Each returns what to print.

use std::{
    fmt::Write,
    future::ready,
    io::{self, IsTerminal},
    mem,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use lock_any::{
    Client, DistributedLock, DistributedLockExt, Error, ErrorKind, Health, Holder, LockAdmin, Mode,
    Status, Token,
};
use serde_json::{Value, json};

use crate::{failure::Failure, text};

pub(crate) async fn status(client: &Client, name: &str, json: bool) -> Result<String, Failure> {
    let lock = (name.to_owned(), client.inspect(name).await?);
    Ok(if json { text::json(&as_json(&lock)) } else { as_table(&[lock]) })
}

pub(crate) async fn list(client: &Client, prefix: &str, json: bool) -> Result<String, Failure> {
    let inspect = async |name: String| match client.inspect(&name).await {
        Ok(status) => Ok((!status.holders().is_empty()).then_some((name, status))),
        // Something is wrong with this name alone.
        Err(error) if error.kind() == ErrorKind::Other => {
            text::complain(&error.to_string());
            Ok(None)
        }
        Err(error) => Err(error),
    };
    let locks: Vec<_> =
        stream::iter(client.list(prefix).await?).map(inspect).buffered(32).try_collect().await?;
    let locks: Vec<_> = locks.into_iter().flatten().collect();
    Ok(if json { text::json(&locks.iter().map(as_json).collect()) } else { as_table(&locks) })
}

/// Returns once the holder has let go, or its time is over.
pub(crate) async fn release(client: &Client, name: &str, token: Token) -> Result<String, Failure> {
    if !client.force_release(name, token).await? {
        let message = format!("no holder of {name:?} has token {token}; see `lockctl status`");
        return Err(Failure::new(1, message));
    }
    // The holder's client may have handed the lock on, which changes only the token's last byte.
    let is_meant = |holder: &Holder| {
        holder.token().is_some_and(|own| u64::from(own) >> 8 == u64::from(token) >> 8)
    };
    let mut has_told = !io::stderr().is_terminal();
    let is_free = client.watch(name).try_any(|status| {
        let is_held = status.holders().iter().any(is_meant);
        if is_held && !mem::replace(&mut has_told, true) {
            text::complain("waiting for the holder to let go, for at most its TTL");
        }
        ready(!is_held)
    });
    tokio::select! {
        is_free = is_free => is_free.map(|_| String::new()).map_err(Failure::from),
        _ = client.health_changes().any(|health| ready(health == Health::Disconnected)) => {
            let message = format!("lock {name:?} will be free within its holder's TTL, but the server has stopped answering");
            Err(Error::new(ErrorKind::Unavailable, message).into())
        }
    }
}

pub(crate) async fn extend(
    client: &Client,
    name: &str,
    token: Token,
    keep_for: Duration,
) -> Result<String, Failure> {
    if client.extend(name, token, keep_for).await? {
        return Ok(String::new());
    }
    let status = client.inspect(name).await?;
    let message = if status.holders().iter().any(|holder| holder.token() == Some(token)) {
        format!(
            "token {token} holds {name:?}, but the hold is not kept: it was taken without \
             --keep-for, its keep is over, or it is being released"
        )
    } else {
        format!("token {token} has no kept hold on {name:?}; it may have run out")
    };
    Err(Failure::new(1, message))
}

/// Prints as it goes, until nobody reads.
pub(crate) async fn watch(client: &Client, name: &str, json: bool) -> Result<String, Failure> {
    let mut changes = client.watch(name);
    while let Some(status) = changes.try_next().await? {
        let line =
            if json { text::json(&as_json(&(name.to_owned(), status))) } else { as_line(&status) };
        if !text::print(&line)? {
            break;
        }
    }
    Ok(String::new())
}

/// Tokens are strings, since JSON readers round large numbers.
fn as_json((name, status): &(String, Status)) -> Value {
    let holder = |holder: &Holder| {
        let (mode, limit) = match holder.mode() {
            Mode::Permit { limit } => ("permit".to_owned(), Some(limit)),
            mode => (mode.to_string(), None),
        };
        let token = holder.token().map(|token| token.to_string());
        let since = holder.since().and_then(timestamp);
        json!({ "since": since, "mode": mode, "limit": limit, "token": token, "client": holder.client(), "note": holder.metadata() })
    };
    json!({ "name": name, "holders": status.holders().iter().map(holder).collect::<Value>(), "waiting": status.waiting() })
}

/// `None` past the year 9999, which only a broken record has.
fn timestamp(time: SystemTime) -> Option<String> {
    let mut text = String::new();
    write!(text, "{}", humantime::format_rfc3339_millis(time)).ok().map(|()| text)
}

/// In whole seconds. A holder whose clock is ahead of ours is taken to have just begun.
fn age(holder: &Holder) -> String {
    let Some(since) = holder.since() else { return "-".to_owned() };
    let age = Duration::from_secs(since.elapsed().unwrap_or_default().as_secs());
    humantime::format_duration(age).to_string().replace(' ', "")
}

fn as_line(status: &Status) -> String {
    let describe = |holder: &Holder| {
        let token = holder.token().map_or(String::new(), |token| format!(", token {token}"));
        let note = holder.metadata().map_or(String::new(), |note| format!(", {note}"));
        format!(
            "{} ({}{token}{note})",
            holder.client().unwrap_or("a foreign client"),
            holder.mode()
        )
    };
    let holders: Vec<String> = status.holders().iter().map(describe).collect();
    let state = if holders.is_empty() {
        "free".to_owned()
    } else {
        format!("held by {}", holders.join(", "))
    };
    format!("{} {}\n", timestamp(SystemTime::now()).unwrap_or_default(), text::plain(&state))
}

fn as_table(locks: &[(String, Status)]) -> String {
    let mut rows =
        vec![["NAME", "MODE", "TOKEN", "HOLDER", "WAITING", "AGE", "NOTE"].map(String::from)];
    for (name, status) in locks {
        let waiting = status.waiting().to_string();
        if status.holders().is_empty() {
            rows.push([name, "free", "-", "-", &waiting, "-", ""].map(String::from));
        }
        for holder in status.holders() {
            let (mode, token) = (
                holder.mode().to_string(),
                holder.token().map_or("-".to_owned(), |token| token.to_string()),
            );
            let (client, note) =
                (holder.client().unwrap_or("(foreign)"), holder.metadata().unwrap_or_default());
            rows.push(
                [name, &mode, &token, client, &waiting, &age(holder), note].map(String::from),
            );
        }
    }
    text::table(&rows)
}
