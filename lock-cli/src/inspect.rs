//! The commands that look at locks. Each returns what to print.

use std::{
    future::ready,
    io::{self, IsTerminal},
    mem, slice,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use lock_any::{
    Client, DistributedLock, DistributedLockExt, Error, ErrorKind, Health, Holder, LockAdmin, Mode,
    Once, Status, Token, Waiter,
};
use serde_json::{Value, json};

use crate::{
    failure::Failure,
    text::{self, timestamp},
};

pub(crate) async fn status(client: &Client, name: &str, json: bool) -> Result<String, Failure> {
    let lock = (name.to_owned(), client.inspect(name).await?);
    Ok(if json {
        text::json(&as_json(&lock))
    } else {
        as_table(slice::from_ref(&lock)) + &waiters_table(&lock.1)
    })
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
    let mut names = client.list(prefix).await?;
    // `lockctl runs` shows those.
    names.retain(|name| !Once::is_record(name) || prefix.contains('#'));
    let locks: Vec<_> = stream::iter(names).map(inspect).buffered(32).try_collect().await?;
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
        [holder.token(), holder.next_token()]
            .into_iter()
            .flatten()
            .any(|own| u64::from(own) >> 8 == u64::from(token) >> 8)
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
    let message = if status.holders().iter().any(|holder| holder.has_token(token)) {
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
    let request = |mode, since: Option<SystemTime>, client: Option<&str>, note: Option<&str>| {
        let (mode, limit) = match mode {
            Mode::Permit { limit } => ("permit".to_owned(), Some(limit)),
            mode => (mode.to_string(), None),
        };
        let since = since.and_then(timestamp);
        json!({ "since": since, "mode": mode, "limit": limit, "client": client, "note": note })
    };
    let holder = |holder: &Holder| {
        let mut value = request(holder.mode(), holder.since(), holder.client(), holder.metadata());
        value["token"] = json!(holder.token().map(|token| token.to_string()));
        if let Some(token) = holder.next_token() {
            value["next_token"] = json!(token.to_string());
        }
        value["kept_until"] = json!(holder.kept_until().and_then(timestamp));
        value["present"] = json!(holder.is_present());
        value
    };
    let waiter = |waiter: &Waiter| {
        request(waiter.mode(), waiter.since(), waiter.client(), waiter.metadata())
    };
    json!({
        "name": name,
        "holders": status.holders().iter().map(holder).collect::<Value>(),
        "waiting": status.waiting(),
        "waiters": status.waiters().iter().map(waiter).collect::<Value>(),
    })
}

/// In whole seconds. A holder whose clock is ahead of ours is taken to have just begun.
fn age(since: Option<SystemTime>) -> String {
    let Some(since) = since else { return "-".to_owned() };
    text::duration(Duration::from_secs(since.elapsed().unwrap_or_default().as_secs()))
}

/// When its keep ends, and whether anything but that is left.
fn keep(holder: &Holder) -> String {
    let Some(until) = holder.kept_until().and_then(timestamp) else { return "-".to_owned() };
    let process = if holder.is_present() { "process running" } else { "process gone" };
    format!("{}Z, {process}", until.split('.').next().unwrap_or_default())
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
    let mut rows = vec![
        ["NAME", "MODE", "TOKEN", "HOLDER", "WAITING", "AGE", "KEPT UNTIL", "NOTE"]
            .map(String::from),
    ];
    for (name, status) in locks {
        let waiting = status.waiting().to_string();
        if status.holders().is_empty() {
            rows.push([name, "free", "-", "-", &waiting, "-", "-", ""].map(String::from));
        }
        for holder in status.holders() {
            let (mode, token) = (
                holder.mode().to_string(),
                holder.token().map_or("-".to_owned(), |token| token.to_string()),
            );
            let (client, note) =
                (holder.client().unwrap_or("(foreign)"), holder.metadata().unwrap_or_default());
            rows.push(
                [name, &mode, &token, client, &waiting, &age(holder.since()), &keep(holder), note]
                    .map(String::from),
            );
        }
    }
    text::table(&rows)
}

/// Empty if nobody waits.
fn waiters_table(status: &Status) -> String {
    if status.waiters().is_empty() {
        return String::new();
    }
    let row = |waiter: &Waiter| {
        let (client, note) =
            (waiter.client().unwrap_or("(foreign)"), waiter.metadata().unwrap_or_default());
        [client, &waiter.mode().to_string(), &age(waiter.since()), note].map(String::from)
    };
    let head = ["WAITER", "MODE", "AGE", "NOTE"].map(String::from);
    format!(
        "\n{}",
        text::table(&Vec::from_iter([head].into_iter().chain(status.waiters().iter().map(row))))
    )
}
