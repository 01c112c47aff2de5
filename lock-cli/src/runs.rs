//! `lockctl runs`.

use std::time::Duration;

use lock_any::{Client, Once, Run};
use serde_json::{Value, json};

use crate::{failure::Failure, text};

pub(crate) async fn show(client: &Client, name: &str, json: bool) -> Result<String, Failure> {
    let runs = Once::new(client.clone(), name).runs().await?;
    if json {
        return Ok(text::json(&runs.iter().map(as_json).collect()));
    }
    let head = ["KEY", "ATTEMPT", "OUTCOME", "STATUS", "CLIENT", "STARTED", "TOOK", "MESSAGE"];
    let rows = [head.map(String::from)].into_iter().chain(runs.iter().map(as_row));
    Ok(text::table(&Vec::from_iter(rows)))
}

fn as_json(run: &Run) -> Value {
    json!({
        "key": run.key(),
        "attempt": run.attempt(),
        "outcome": run.outcome().to_string(),
        "client": run.client(),
        "started": text::timestamp(run.started()),
        "ended": run.ended().and_then(text::timestamp),
        "status": run.status(),
        "message": run.message(),
    })
}

fn as_row(run: &Run) -> [String; 8] {
    let took = run.ended().map(|ended| ended.duration_since(run.started()).unwrap_or_default());
    let took = took.map(|took| match took.as_secs() {
        0 => text::duration(took),
        seconds => text::duration(Duration::from_secs(seconds)),
    });
    let or_dash = |cell: Option<String>| cell.unwrap_or("-".to_owned());
    [
        run.key().to_owned(),
        run.attempt().to_string(),
        run.outcome().to_string(),
        or_dash(run.status().map(|status| status.to_string())),
        or_dash(run.client().map(str::to_owned)),
        or_dash(text::timestamp(run.started())),
        or_dash(took),
        run.message().unwrap_or_default().to_owned(),
    ]
}
