//! What makes a deployment unsafe or slow for locks, in sentences for an operator.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use crate::{
    config::Config,
    connection::Deafness,
    socket::{info_field, query},
    topology::Node,
};

pub(crate) async fn find(config: &Config, nodes: &[Arc<Node>]) -> Vec<String> {
    let asked = nodes.iter().map(|node| of_node(config, node));
    let mut warnings = join_all(asked).await.concat();
    let (wait, ttl) = (config.recovery_wait, config.timeouts.ttl);
    if !wait.is_zero() && wait < ttl {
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
    if let Some(deafness) = link.deafness {
        let cause = match deafness {
            Deafness::NoResp3 => "the server has no HELLO, and so no RESP3".to_owned(),
            Deafness::NoSubscribe => "the server has no SUBSCRIBE".to_owned(),
            Deafness::NoChannels => {
                format!("this user may not use the channels &{}", config.keys.lock("*"))
            }
        };
        warnings.push(format!(
            "{cause}, so waiters poll five times a second, and a hand-over takes up to 200ms"
        ));
    }
    let info = timeout_at(deadline, query::<String>(link.redis(), &["INFO"]));
    let Ok(Ok(info)) = info.await else { return warnings };
    if let Some(policy) =
        info_field(&info, "maxmemory_policy").filter(|policy| *policy != "noeviction")
    {
        warnings.push(format!(
            "maxmemory-policy is {policy:?}, so Redis may evict a held lock; use noeviction"
        ));
    }
    let replicas =
        info_field(&info, "connected_slaves").and_then(|count| count.parse().ok()).unwrap_or(0);
    if config.replicas < replicas && config.recovery_wait < config.timeouts.ttl {
        warnings.push(format!(
            "replicas={} is too low for this master: a failover may promote a replica that lacks a \
             grant; use replicas={replicas}, or a recovery_wait above the TTL",
            config.replicas
        ));
    }
    warnings
}
