//! What makes a deployment unsafe or slow for locks, in sentences for an operator.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use crate::{config::Config, connection::PollingReason, topology::Node};

pub(crate) async fn find(config: &Config, nodes: &[Arc<Node>]) -> Vec<String> {
    let asked = nodes.iter().map(|node| of_node(config, node));
    let mut warnings = join_all(asked).await.concat();
    let is_short = |wait: &Duration| *wait < config.timeouts.ttl && !config.allows_data_loss();
    if let Some(wait) = config.recovery_wait.filter(is_short) {
        warnings.push(format!(
            "a recovery_wait of {wait:?} is below the TTL, so it does not prevent two holders"
        ));
    }
    warnings.sort();
    warnings.dedup();
    warnings
}

/// What can be learnt of one master within the time that a renewal has.
async fn of_node(config: &Config, node: &Node) -> Vec<String> {
    let deadline = Instant::now() + config.timeouts.renewal;
    let Ok(Ok(link)) = timeout_at(deadline, node.master.link()).await else { return Vec::new() };
    let mut warnings = Vec::from_iter(node.master.sentinel_warning());
    if let Some(polling_reason) = link.polling_reason {
        let cause = match polling_reason {
            PollingReason::NoResp3 => "the server has no HELLO, and so no RESP3".to_owned(),
            PollingReason::NoSubscribe => "the server has no SUBSCRIBE".to_owned(),
            PollingReason::NoChannels => {
                format!("this user may not use the channels &{}", config.keys.lock("*"))
            }
        };
        warnings.push(format!(
            "{cause}, so waiters poll five times a second, and a hand-over takes up to 200ms"
        ));
    }
    let info = link.recovery.info();
    if config.allows_data_loss() {
        return warnings;
    }
    if !info.is_known() {
        let warning = "the server does not answer INFO, so a failover, an old snapshot or an eviction \
                       may go unnoticed, and make two holders";
        warnings.push(warning.to_owned());
    } else if info.can_evict() {
        let warning = "the server can evict keys, and grants nothing for a TTL after each time that it \
                       does; use maxmemory-policy noeviction";
        warnings.push(warning.to_owned());
    }
    warnings
}
