//! Finds the master through Sentinel, and follows it when it moves.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use lock_core::{
    Error, ErrorKind, Result,
    driver::support::{Host, Hosts, Redial},
};
use redis::aio::MultiplexedConnection;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    connection::{open, query},
    node::{Context, Master},
};

pub(crate) struct Sentinels {
    context: Arc<Context>,
    members: Vec<(Hosts, Redial<MultiplexedConnection>)>,
}

impl Sentinels {
    pub(crate) fn new(context: Arc<Context>) -> Arc<Self> {
        let member = |host: &Host| (Hosts::new(vec![host.clone()]), Redial::new(context.timeouts));
        Arc::new(Self { members: context.route.target.hosts.iter().map(member).collect(), context })
    }

    /// A Sentinel that is cut off names an old master, so a majority is asked, if one answers, and
    /// the newest configuration wins.
    pub(crate) async fn master(&self) -> Result<Host> {
        let mut asked: FuturesUnordered<_> =
            self.members.iter().map(|member| self.ask(member)).collect();
        let stop_waiting = Instant::now() + self.context.timeouts.patience / 2;
        let (mut answers, mut failure) = (Vec::new(), None::<Error>);
        while answers.len() <= self.members.len() / 2 {
            let next = match answers.is_empty() {
                true => asked.next().await,
                false => timeout_at(stop_waiting, asked.next()).await.ok().flatten(),
            };
            match next {
                Some(Ok(answer)) => answers.push(answer),
                Some(Err(error)) => {
                    failure = failure.filter(|f| f.kind() != ErrorKind::Unavailable).or(Some(error))
                }
                None => break,
            }
        }
        let newest = answers.into_iter().max_by_key(|(epoch, _)| *epoch).map(|(_, host)| host);
        newest.ok_or_else(|| {
            failure.unwrap_or_else(|| Error::new(ErrorKind::Unavailable, "no Sentinel answers"))
        })
    }

    async fn ask(
        &self,
        (hosts, redial): &(Hosts, Redial<MultiplexedConnection>),
    ) -> Result<(u64, Host)> {
        let (target, timeouts) = (&self.context.route.target, &self.context.timeouts);
        let credentials = target.sentinel_credentials.as_ref();
        let dial = |host, _| async move { open(target, credentials, &host).await };
        let (link, name) = (redial.get(hosts, dial).await?, target.path.concat());
        link.request(timeouts.patience, async {
            let address: Option<(String, u16)> =
                query((*link).clone(), &["SENTINEL", "GET-MASTER-ADDR-BY-NAME", &name]).await?;
            let (host, port) = address.ok_or_else(|| {
                Error::new(
                    ErrorKind::InvalidInput,
                    format!("Sentinel knows no master called {name:?}"),
                )
            })?;
            let state: HashMap<String, String> =
                query((*link).clone(), &["SENTINEL", "MASTER", &name]).await?;
            let epoch = state.get("config-epoch").and_then(|epoch| epoch.parse().ok());
            Ok((epoch.unwrap_or(0), Host { name: host, port }))
        })
        .await
    }

    /// After a failover the old master may take writes for ten more seconds, so it is not enough to
    /// wait for an error.
    pub(crate) async fn follow(self: Arc<Self>, master: Weak<Master>) {
        loop {
            sleep(self.context.timeouts.patience.min(Duration::from_secs(1))).await;
            let Some(link) = master.upgrade().map(|master| master.redial.current()) else { return };
            if let (Some(link), Ok(named)) = (link, self.master().await)
                && link.host != named
            {
                link.sever();
            }
        }
    }
}
