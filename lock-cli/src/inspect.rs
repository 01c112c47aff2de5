//! The commands that look at locks. Each returns what to print.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use lock_any::{Client, DistributedLock, Holder, LockAdmin, Mode, Status, Token};
use serde_json::{Value, json};

use crate::{failure::Failure, text};

pub(crate) async fn status(client: &Client, name: &str, json: bool) -> Result<String, Failure> {
    let lock = (name.to_owned(), client.inspect(name).await?);
    Ok(if json { text::json(&as_json(&lock)) } else { as_table(&[lock]) })
}

pub(crate) async fn list(client: &Client, prefix: &str, json: bool) -> Result<String, Failure> {
    let inspect = async |name: String| client.inspect(&name).await.map(|status| (name, status));
    let mut locks: Vec<_> =
        stream::iter(client.list(prefix).await?).map(inspect).buffered(32).try_collect().await?;
    locks.retain(|(_, status)| !status.holders().is_empty());
    Ok(if json { text::json(&locks.iter().map(as_json).collect()) } else { as_table(&locks) })
}

pub(crate) async fn release(client: &Client, name: &str, token: Token) -> Result<String, Failure> {
    match client.force_release(name, token).await? {
        true => Ok(String::new()),
        false => Err(Failure::new(
            1,
            format!("no holder of {name:?} has token {token}; see `lockctl status`"),
        )),
    }
}

pub(crate) async fn doctor(client: &Client) -> Result<String, Failure> {
    // Shared, so that two doctors do not wait for each other.
    let probe =
        lock_any::Request::new("lockctl-doctor").with_mode(Mode::Shared).with_timeout(client.ttl());
    let mut times = Vec::new();
    for _ in 0..11 {
        let start = Instant::now();
        client.acquire(probe.clone()).await?.release().await?;
        times.push(start.elapsed());
    }
    times.sort();
    let (median, slowest) = (times[times.len() / 2], times[times.len() - 1]);
    let mut rows = vec![
        [
            "lock and release".to_owned(),
            format!("median {median:.1?}, slowest {slowest:.1?}, of {}", times.len()),
        ],
        ["granted TTL".to_owned(), format!("{:?}", client.ttl())],
    ];
    let mut warnings = client.warnings();
    if median > client.ttl() / 10 {
        warnings
            .push("the server is slow for this TTL, so locks may be lost; raise ttl".to_owned());
    }
    if warnings.is_empty() {
        rows.push(["warnings".to_owned(), "none".to_owned()]);
    }
    rows.extend(warnings.into_iter().map(|warning| ["warning".to_owned(), warning]));
    Ok(text::table(&rows))
}

/// Tokens are strings, since JSON readers round large numbers.
fn as_json((name, status): &(String, Status)) -> Value {
    let holder = |holder: &Holder| {
        let (mode, limit) = match holder.mode() {
            Mode::Permit { limit } => ("permit".to_owned(), Some(limit)),
            mode => (mode.to_string(), None),
        };
        let token = holder.token().map(|token| token.to_string());
        json!({ "mode": mode, "limit": limit, "token": token, "client": holder.client(), "note": holder.metadata() })
    };
    json!({ "name": name, "holders": status.holders().iter().map(holder).collect::<Value>(), "waiting": status.waiting() })
}

fn as_table(locks: &[(String, Status)]) -> String {
    let mut rows = vec![["NAME", "MODE", "TOKEN", "HOLDER", "WAITING", "NOTE"].map(String::from)];
    for (name, status) in locks {
        let waiting = status.waiting().to_string();
        if status.holders().is_empty() {
            rows.push([name, "free", "-", "-", &waiting, ""].map(String::from));
        }
        for holder in status.holders() {
            let (mode, token) = (
                holder.mode().to_string(),
                holder.token().map_or("-".to_owned(), |token| token.to_string()),
            );
            let (client, note) =
                (holder.client().unwrap_or("(foreign)"), holder.metadata().unwrap_or_default());
            rows.push([name, &mode, &token, client, &waiting, note].map(String::from));
        }
    }
    text::table(&rows)
}
