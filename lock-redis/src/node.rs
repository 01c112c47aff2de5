//! One master: the only one, the one that Sentinel names, or one of a cluster's.

use std::{pin::pin, slice, sync::Arc, time::Duration};

use futures_util::future::join_all;
use lock_core::{
    Error, Result,
    driver::support::{Batcher, Host, Hosts, Link, Redial, Route, Timeouts},
};
use redis::Value;

use crate::{
    connection::Connection,
    queue::{Caller, Op},
    sentinel::Sentinels,
    wakeups::Wakeups,
};

/// Several small batches let the server run one while the client works on the replies to another.
const LANES: usize = 8;
const OPS_PER_BATCH: usize = 8;

/// What all of a session's nodes share.
pub(crate) struct Context {
    pub(crate) route: Arc<Route>,
    pub(crate) timeouts: Timeouts,
    pub(crate) caller: Caller,
    pub(crate) wakeups: Arc<Wakeups>,
}

/// A reply, and the link on which the wake-ups that follow from it arrive.
pub(crate) type Answer = (Value, Arc<Link<Connection>>);

pub(crate) struct Node {
    pub(crate) master: Arc<Master>,
    batcher: Batcher<Op, Answer>,
}

impl Node {
    /// With `sentinels`, the host is whichever they name.
    pub(crate) fn new(
        context: Arc<Context>,
        host: Host,
        sentinels: Option<Arc<Sentinels>>,
    ) -> Arc<Self> {
        let redial = Redial::new(context.timeouts);
        let master = Arc::new(Master { context, hosts: Hosts::new(vec![host]), sentinels, redial });
        let sender = master.clone();
        let batcher = Batcher::spawn(
            &master.context.route.crew,
            LANES,
            OPS_PER_BATCH,
            move |ops: Vec<Op>| {
                let master = sender.clone();
                async move {
                    let link = master.link().await?;
                    let replies = master.send(&link, master.context.timeouts.request, &ops).await?;
                    Ok(replies.into_iter().map(|reply| Ok((reply?, link.clone()))).collect())
                }
            },
        );
        Arc::new(Self { master, batcher })
    }

    pub(crate) async fn run(&self, op: Op) -> Result<Answer> {
        self.batcher.call(op).await
    }
}

pub(crate) struct Master {
    context: Arc<Context>,
    hosts: Hosts,
    sentinels: Option<Arc<Sentinels>>,
    pub(crate) redial: Redial<Connection>,
}

impl Master {
    pub(crate) async fn link(&self) -> Result<Arc<Link<Connection>>> {
        let dial = |host, severed| async move {
            let host = match &self.sentinels {
                Some(sentinels) => sentinels.master().await?,
                None => host,
            };
            Connection::dial(&self.context, host, severed).await
        };
        self.redial.get(&self.hosts, dial).await
    }

    /// Sends `ops` at once, ahead of any that wait for a batch.
    pub(crate) async fn send(
        &self,
        link: &Link<Connection>,
        limit: Duration,
        ops: &[Op],
    ) -> Result<Vec<Result<Value>>> {
        let caller = &self.context.caller;
        if !caller.in_cluster {
            // A demoted master refuses writes for as long as we stay connected to it.
            let replies = link.request(limit, pin!(caller.call(link.redis(), ops))).await?;
            return Ok(replies.into_iter().map(|reply| link.sever_if_unavailable(reply)).collect());
        }
        let calls = join_all(ops.iter().map(|op| caller.call(link.redis(), slice::from_ref(op))));
        let only = |replies: Result<Vec<_>, Error>| replies?.pop().unwrap_or(Ok(Value::Nil));
        Ok(link.call(limit, calls).await?.into_iter().map(only).collect())
    }
}
