//! Finds the master through Sentinel.
//!
//! A client uses a master only while a majority of the Sentinels name it. Two majorities share a
//! Sentinel, so once any client uses a new master, no client renews on the old one, not even one
//! that is cut off together with it.

use std::{
    collections::HashMap,
    slice,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Credentials, Host,
        util::{Endpoint, Link, Reconnector},
    },
};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use tokio::time::timeout;

use crate::{
    config::Config,
    socket::{self, Login, query},
};

type Member = Arc<Reconnector<MultiplexedConnection>>;

pub(super) struct Sentinels {
    config: Arc<Config>,
    master_name: String,
    credentials: Option<Credentials>,
    listed: Vec<Member>,
    /// The others, as those in the URL name them.
    discovered: Mutex<HashMap<Host, Member>>,
    /// How many Sentinels there are by their own account, listed in the URL or not.
    total: AtomicUsize,
}

/// What one Sentinel says.
#[derive(Clone)]
pub(super) struct Vote {
    pub(super) host: Host,
    /// Rises with every failover.
    epoch: u64,
    /// The Sentinel's own id, where it may be reached under two addresses.
    id: Option<String>,
    /// The master that this Sentinel is replacing right now.
    replacing: Option<Host>,
    sentinels: usize,
}

/// For whose answers to wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    Majority,
    /// Also every other Sentinel that is connected, since only the one that leads a failover knows
    /// of it before the promotion.
    All,
}

impl Sentinels {
    pub(super) fn new(
        config: Arc<Config>,
        master_name: String,
        credentials: Option<Credentials>,
    ) -> Self {
        let mut hosts = config.hosts.clone();
        hosts.sort_by_key(Host::to_string);
        hosts.dedup();
        let listed = hosts.iter().map(|host| member(host, &config)).collect();
        let (discovered, total) = Default::default();
        Self { config, master_name, credentials, listed, discovered, total }
    }

    /// The master that a majority names.
    pub(super) async fn master(&self) -> Result<Vote> {
        let polled = self.poll(Wait::Majority).await;
        if polled.is_err() && self.discover().await {
            return Ok(self.poll(Wait::Majority).await?.0);
        }
        Ok(polled?.0)
    }

    /// Fails unless a majority names the master at `endpoint`, and no Sentinel that has answered is
    /// replacing it. The connection is closed if they name another.
    pub(super) async fn confirm(&self, endpoint: &Endpoint, wait: Wait) -> Result<()> {
        let polled = timeout(self.config.timeouts.renewal, self.poll(wait)).await;
        let (named, votes) =
            polled.map_err(|_| Error::unavailable("no majority of the Sentinels answers"))??;
        if named.host != *endpoint.host() {
            endpoint.close();
            return Err(Error::unavailable("the Sentinels name another master"));
        }
        let objects = |vote: &Vote| {
            vote.replacing.as_ref() == Some(&named.host)
                || (vote.host != named.host && vote.epoch > named.epoch)
        };
        if votes.iter().any(objects) {
            Err(Error::unavailable("a failover is under way"))
        } else {
            Ok(())
        }
    }

    /// Connects to those that a poll has not waited for.
    pub(super) async fn reconnect(&self) {
        let members = self.members();
        let attempts = join_all(members.iter().map(|member| self.link(member)));
        let _ = tokio::join!(timeout(self.config.timeouts.renewal, attempts), self.discover());
    }

    fn members(&self) -> Vec<Member> {
        self.listed.iter().chain(self.discovered.lock().values()).cloned().collect()
    }

    /// Asks for the Sentinels that the URL leaves out, if there are any. Returns whether it got an answer.
    async fn discover(&self) -> bool {
        if self.total.load(Relaxed) <= self.listed.len() || !self.config.has_gate() {
            return false;
        }
        let Some(link) = self.members().iter().find_map(|member| member.current()) else {
            return false;
        };
        let ask = ["SENTINEL", "SENTINELS", &self.master_name];
        let others = query::<Vec<HashMap<String, String>>>((*link).clone(), &ask);
        let Ok(others) = link.request(self.config.timeouts.renewal, others).await else {
            return false;
        };
        let host_of = |other: &HashMap<String, String>| {
            Some(Host::new(other.get("ip")?, other.get("port")?.parse().ok()?))
        };
        let mut discovered = self.discovered.lock();
        let hosts: Vec<Host> = others.iter().filter_map(host_of).collect();
        discovered.retain(|host, _| hosts.contains(host) || host == link.endpoint().host());
        for host in hosts.into_iter().filter(|host| !self.config.hosts.contains(host)) {
            discovered.entry(host).or_insert_with_key(|host| member(host, &self.config));
        }
        true
    }

    pub(super) fn warning(&self) -> Option<String> {
        let (listed, total) = (self.listed.len(), self.total.load(Relaxed));
        (listed < total)
            .then(|| format!("the URL lists {listed} of the {total} Sentinels; list them all"))
    }

    /// How many must agree. A client that may lose data makes do with the Sentinels in its URL.
    fn majority(&self, total: usize) -> usize {
        let listed = self.listed.len();
        if listed < total && !self.config.has_gate() { listed.div_ceil(2) } else { total / 2 + 1 }
    }

    /// Returns the majority's vote, and all that came in.
    async fn poll(&self, wait: Wait) -> Result<(Vote, Vec<Vote>)> {
        let members = self.members();
        let mut asked = FuturesUnordered::new();
        let mut awaited = 0;
        for member in &members {
            let is_awaited = usize::from(wait == Wait::All && member.current().is_some());
            awaited += is_awaited;
            asked.push(async move { (self.ask(member).await, is_awaited) });
        }
        let (mut votes, mut named, mut failure) = (Vec::new(), None, None::<Error>);
        while let Some((answer, was_awaited)) = asked.next().await {
            awaited -= was_awaited;
            match answer {
                Ok(vote) => {
                    votes.retain(|other: &Vote| vote.id.is_none() || other.id != vote.id);
                    votes.push(vote);
                    named = self.count(&votes);
                }
                // A refusal says more than a Sentinel that is down.
                Err(error) if failure.is_none() || error.kind() != ErrorKind::Unavailable => {
                    failure = Some(error);
                }
                Err(_) => {}
            }
            if named.is_some() && awaited == 0 {
                break;
            }
        }
        match (named, failure) {
            (Some(named), _) => Ok((named, votes)),
            (None, Some(failure)) if votes.is_empty() => Err(failure),
            (None, Some(failure)) => {
                Err(Error::unavailable(format!("no majority of the Sentinels agrees: {failure}")))
            }
            (None, None) if votes.len() < self.majority(self.total.load(Relaxed)) => {
                Err(Error::unavailable(
                    "no majority of the Sentinels is known; list them all in the URL",
                ))
            }
            (None, None) => Err(Error::unavailable("the Sentinels disagree about the master")),
        }
    }

    /// The newest vote for the master that has a majority, if one has.
    fn count(&self, votes: &[Vote]) -> Option<Vote> {
        // A Sentinel that has just started knows of no others yet.
        let known = votes.iter().map(|vote| vote.sentinels).max().unwrap_or(0);
        let total = known.max(self.listed.len());
        self.total.store(total, Relaxed);
        let majority = self.majority(total);
        let wins =
            |vote: &&Vote| votes.iter().filter(|other| other.host == vote.host).count() >= majority;
        votes.iter().filter(wins).max_by_key(|vote| vote.epoch).cloned()
    }

    async fn link(
        &self,
        member: &Reconnector<MultiplexedConnection>,
    ) -> Result<Arc<Link<MultiplexedConnection>>> {
        let login = &Login::of_sentinel(&self.config, self.credentials.clone());
        member.get(|endpoint| async move { socket::open(&endpoint, login).await }).await
    }

    async fn ask(&self, member: &Reconnector<MultiplexedConnection>) -> Result<Vote> {
        let (link, name) = (self.link(member).await?, &*self.master_name);
        // In this order, a new epoch never comes with the old address. While a failover ends, only
        // the second reply has the new one.
        let (state, address) =
            (["SENTINEL", "MASTER", name], ["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name]);
        let own_id = async {
            if self.discovered.lock().is_empty() {
                return Ok(None);
            }
            query((*link).clone(), &["SENTINEL", "MYID"]).await.map(Some)
        };
        let vote = async {
            let (state, address, id) = tokio::join!(
                biased;
                query::<HashMap<String, String>>((*link).clone(), &state),
                query::<Option<(String, u16)>>((*link).clone(), &address),
                own_id,
            );
            let unknown = || Error::invalid(format!("Sentinel knows no master called {name:?}"));
            let (name, port) = address?.ok_or_else(unknown)?;
            Ok(Vote::new(id?, Host::new(name, port), &state?))
        };
        link.request(self.config.timeouts.renewal * 3 / 4, vote).await
    }
}

impl Vote {
    fn new(id: Option<String>, host: Host, state: &HashMap<String, String>) -> Self {
        let field = |name: &str| state.get(name).map_or("", String::as_str);
        // A Sentinel that still waits to be elected may never be.
        let leads_failover = field("flags").contains("force_failover")
            || !matches!(field("failover-state"), "" | "wait_start");
        let old = Host::new(field("ip"), field("port").parse().unwrap_or(0));
        Self {
            id,
            host,
            epoch: field("config-epoch").parse().unwrap_or(0),
            replacing: leads_failover.then_some(old),
            sentinels: field("num-other-sentinels").parse().unwrap_or(0_usize).saturating_add(1),
        }
    }
}

fn member(host: &Host, config: &Config) -> Member {
    Arc::new(Reconnector::new(slice::from_ref(host), config.timeouts))
}
