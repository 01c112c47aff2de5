//! Redis has no sessions. Each entry expires by itself, and a renewal extends them all.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::{BoxFuture, join_all, try_join_all};
use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Driver, Entry, Pause, Place, Renewal, Roster, Session, Standing, Stored, Wake,
        util::{Link, spawn},
    },
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    config::Config,
    connection::Connection,
    error::malformed,
    protocol::{self, Found, Op},
    read_only, rights,
    socket::query,
    topology::{Answer, Masters, Node},
    wakeups::{Grant, Listener, POLL, Wakeups},
    warnings,
};

pub(crate) struct RedisDriver(pub(crate) Arc<Config>);

#[async_trait]
impl Driver for RedisDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let (config, wakeups) = (self.0.clone(), Wakeups::new(self.0.keys.new_channel()));
        let masters = Masters::connect(config.clone(), wakeups.clone()).await?;
        Ok(Arc::new(RedisSession { config, wakeups, masters, in_doubt: Mutex::default() }))
    }
}

struct RedisSession {
    config: Arc<Config>,
    wakeups: Arc<Wakeups>,
    masters: Masters,
    /// Entries that have left, but whose `join` may land yet; and until when to look for them.
    /// The script refuses a join that lands even later.
    in_doubt: Mutex<Vec<(Entry, Instant)>>,
}

/// An entry of a roster, and its place if it has one.
type Listed<'a> = &'a (Entry, Option<Place>);

impl RedisSession {
    async fn run(&self, op: Op) -> Result<Answer> {
        let answer = async { self.masters.of(op.name())?.run(op).await };
        answer.await.inspect_err(|_| self.masters.refresh_soon())
    }

    /// Runs an operation that must survive a failover, and says whether it found its entry.
    async fn run_confirmed(&self, name: &str, op: Op) -> Result<bool> {
        let (reply, link) = self.run(op).await?;
        self.masters.of(name)?.master.confirm(&link, name).await?;
        Ok(protocol::number(&reply)? == 1)
    }

    async fn standing(
        &self,
        entry: &Entry,
        found: Found,
        listener: Listener,
        link: Arc<Link<Connection>>,
    ) -> Result<Standing> {
        let (sequence, look_again) = match found {
            Found::Gone => return Ok(Standing::Gone),
            Found::Held { sequence, is_safe } => {
                return self.granted(entry, Grant { sequence, is_safe }, &link).await;
            }
            Found::Waiting { sequence, look_again } => (sequence, look_again),
        };
        // The script publishes as it hands the key on, so its message is as good as its reply.
        // Only a check, though, has the replicas confirm the grant and minds the recovery wait.
        let config = &self.config;
        let (needs_check, has_gate) =
            (config.replicas > 0 || config.has_recovery_wait(), config.has_gate());
        let (told, master) = (
            listener.wait(entry.name(), look_again),
            self.masters.of(entry.name())?.master.clone(),
        );
        Ok(Standing::Blocked(Box::pin(async move {
            let grant = tokio::select! {
                biased;
                grant = told => grant.filter(|grant| grant.sequence == sequence && !needs_check),
                () = link.endpoint().closed() => None,
                () = sleep(POLL), if link.deafness.is_some() => None,
            };
            let is_safe = |grant: Grant| {
                grant.is_safe && link.recovery.allows(sequence) && master.check_majority().is_ok()
            };
            if grant.is_some_and(|grant| !has_gate || is_safe(grant)) {
                Wake::Granted
            } else {
                Wake::Check
            }
        })))
    }

    async fn granted(
        &self,
        entry: &Entry,
        grant: Grant,
        link: &Link<Connection>,
    ) -> Result<Standing> {
        let master = &self.masters.of(entry.name())?.master;
        if !entry.is_granted() {
            master.check_majority()?;
            link.redial.note_use();
            if !grant.is_safe || !link.recovery.allows(grant.sequence) {
                let review = link
                    .call(self.config.timeouts.request, link.admit(entry.name(), grant.sequence));
                match Box::pin(review)
                    .await
                    .flatten()
                    .inspect_err(|_| self.masters.refresh_soon())?
                {
                    Standing::Granted => {}
                    standing => return Ok(standing),
                }
            }
        }
        if self.config.replicas > 0 {
            Box::pin(master.confirm(link, entry.name())).await?;
        }
        Ok(Standing::Granted)
    }

    /// Fails if the server of `name` cannot be trusted with a keep of this length.
    async fn check_keep(&self, name: &str, duration: Duration) -> Result<()> {
        if duration <= self.ttl() || self.config.allows_data_loss() {
            return Ok(());
        }
        let link = self.masters.of(name)?.master.link().await?;
        if link.recovery.info().check_keep().is_err() {
            // It may have been configured since the last renewal.
            link.call(self.config.timeouts.request, link.recovery.look()).await??;
        }
        link.recovery.info().check_keep()
    }

    /// Extends the entries on one node, and says for each whether it exists. It may move `proven` back.
    async fn renew_on(
        &self,
        node: &Node,
        entries: &[Listed<'_>],
        proven: &Mutex<Instant>,
    ) -> Result<Vec<Result<bool>>> {
        let (master, limit) = (&node.master, self.config.timeouts.renewal);
        // A node's first connection may take longer, and the other nodes' entries cannot wait for it.
        let link = timeout(limit * 2, master.link()).await;
        let link =
            link.map_err(|_| Error::new(ErrorKind::Unavailable, "a node does not answer"))??;
        let were_granted: Vec<bool> = entries.iter().map(|(entry, _)| entry.is_granted()).collect();
        let ops: Vec<Op> = entries.iter().map(|(entry, _)| Op::Renew(entry.clone())).collect();
        let extend = async {
            if ops.is_empty() { Ok(Vec::new()) } else { master.send(&link, limit, &ops).await }
        };
        let (clock, replies, confirmed) = tokio::join!(
            biased;
            link.request(limit, link.read_clock()),
            extend,
            master.is_still_master(&link, were_granted.contains(&true)),
        );
        if let Some(confirmed) = clock.and(confirmed)? {
            let mut proven = proven.lock();
            *proven = confirmed.min(*proven);
        }

        let mut outcomes = Vec::with_capacity(entries.len());
        for ((listed, was_granted), reply) in entries.iter().zip(were_granted).zip(replies?) {
            let found = reply.and_then(|reply| Found::parse(&reply));
            outcomes.push(found.map(|found| self.note_renewal(listed, was_granted, found)));
        }
        if let Some((entry, _)) = entries.first()
            && let Err(error) = master.confirm(&link, entry.name()).await
        {
            // A holder counts on the replicas, but one that is gone is gone.
            for outcome in outcomes.iter_mut().filter(|outcome| matches!(outcome, Ok(true))) {
                *outcome = Err(error.clone());
            }
        }
        Ok(outcomes)
    }

    /// Passes what a renewal found on to a waiter, and says whether the entry exists.
    fn note_renewal(&self, (entry, place): Listed<'_>, was_granted: bool, found: Found) -> bool {
        match found {
            // This makes up for a message that was lost.
            Found::Held { .. } if !was_granted => self.wakeups.tell(entry.id(), None),
            Found::Waiting { look_again, .. } => self.wakeups.reset_alarm(entry.name(), look_again),
            _ => {}
        }
        place.is_none_or(|place| exists(found, place, was_granted))
    }

    /// Removes, in the background, the entries that a late `join` may have made.
    fn remove_late_joins(&self) {
        let mut in_doubt = self.in_doubt.lock();
        in_doubt.retain(|(_, until)| Instant::now() < *until);
        in_doubt.shrink_to_fit();
        if in_doubt.is_empty() {
            return;
        }
        let leaves = in_doubt.iter().filter_map(|(entry, _)| {
            let (node, op) = (self.masters.of(entry.name()).ok()?, Op::Leave(entry.clone()));
            Some(async move { node.run(op).await })
        });
        let leaves = timeout(self.config.timeouts.renewal, join_all(leaves));
        spawn(async { drop(leaves.await) });
    }

    async fn names_on(&self, node: &Node, prefix: &str) -> Result<Vec<String>> {
        let (link, keys) = (node.master.link().await?, &self.config.keys);
        let pattern = keys.pattern(prefix);
        // For each name, whether its lock was seen, and not only its queue.
        let (mut cursor, mut names) = ("0".to_owned(), HashMap::<String, bool>::new());
        loop {
            let scan = ["SCAN", &cursor, "MATCH", &pattern, "COUNT", "5000"];
            let (next, found): (String, Vec<Vec<u8>>) =
                link.request(self.config.timeouts.request, query(link.redis(), &scan)).await?;
            for key in found.iter().filter_map(|key| str::from_utf8(key).ok()) {
                if let Some(name) = keys.name_of_lock(key) {
                    names.insert(name.to_owned(), true);
                } else if let Some(name) = keys.name_of_queue(key) {
                    names.entry(name.to_owned()).or_insert(false);
                }
            }
            if next == "0" {
                break;
            }
            cursor = next;
        }
        // A queue outlives its last entry if that expired.
        let in_use = names.into_iter().map(|(name, held)| async move {
            (held || self.read(&name).await.is_ok_and(|queue| !queue.is_empty())).then_some(name)
        });
        Ok(join_all(in_use).await.into_iter().flatten().collect())
    }
}

/// After a failover, a replica may still have as a waiter what its master had granted.
fn exists(found: Found, place: Place, granted: bool) -> bool {
    found.sequence() == Some(place.sequence) && (!granted || matches!(found, Found::Held { .. }))
}

/// Tells a node from the others, for as long as it is in use.
fn node_id(node: &Arc<Node>) -> u64 {
    Arc::as_ptr(node).addr() as u64
}

#[async_trait]
impl Session for RedisSession {
    fn ttl(&self) -> Duration {
        self.config.timeouts.ttl
    }

    async fn warnings(&self) -> Vec<String> {
        warnings::find(&self.config, &self.masters.all()).await
    }

    async fn missing_rights(&self) -> Result<Vec<String>> {
        rights::missing(&self.config, &*self.masters.of(rights::NAME)?.master.link().await?).await
    }

    fn partition(&self, name: &str) -> u64 {
        self.masters.of(name).map_or(0, |node| node_id(&node))
    }

    fn pause(&self) -> Option<Pause> {
        let nodes = self.masters.all();
        let pauses = nodes.iter().filter_map(|node| node.master.current_link()?.recovery.pause());
        pauses.max_by_key(|pause| pause.until)
    }

    async fn disturbed(&self) {
        self.wakeups.disturbed().await;
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        if let Some(duration) = entry.keep_for() {
            Box::pin(self.check_keep(entry.name(), duration)).await?;
        }
        let listener = self.wakeups.listen(entry.id());
        let (reply, link) = self.run(Op::Join(entry.clone(), record.to_owned())).await?;
        let found = Found::parse(&reply)?;
        let place = Place::new(found.sequence().ok_or_else(malformed)?);
        Ok((place, self.standing(entry, found, listener, link).await?))
    }

    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing> {
        let listener = self.wakeups.listen(entry.id());
        let (reply, link) = self.run(Op::Renew(entry.clone())).await?;
        let found =
            Some(Found::parse(&reply)?).filter(|found| exists(*found, place, entry.is_granted()));
        self.standing(entry, found.unwrap_or(Found::Gone), listener, link).await
    }

    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        let granted = entry.is_granted();
        let found = Found::parse(&self.run(Op::Amend(entry.clone(), record.to_owned())).await?.0)?;
        if !granted && matches!(found, Found::Held { .. }) {
            self.wakeups.tell(entry.id(), None);
        }
        Ok(exists(found, place, granted))
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        let (reply, _) = self.run(Op::Leave(entry.clone())).await?;
        if entry.in_doubt() {
            self.in_doubt.lock().push((entry.clone(), Instant::now() + self.ttl() * 5 / 4));
        }
        Ok(protocol::number(&reply)? == 1)
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        let mut renewal = Renewal::new(roster.taken_at());
        let mut shares: HashMap<u64, (Arc<Node>, Vec<Listed<'_>>)> = self
            .masters
            .all()
            .into_iter()
            .map(|node| (node_id(&node), (node, Vec::new())))
            .collect();
        for listed @ (entry, _) in roster.entries() {
            match shares.get_mut(&self.partition(entry.name())) {
                Some((_, entries)) => entries.push(listed),
                None => renewal.unconfirmed.push(entry.id()),
            }
        }
        // The entries of one name then share a call, in which its queue is looked at once.
        for (_, entries) in shares.values_mut() {
            entries.sort_unstable_by_key(|(entry, _)| entry.name());
        }
        let proven = Mutex::new(roster.taken_at());
        let renewals = shares.values().map(|(node, entries)| self.renew_on(node, entries, &proven));
        let (mut results, ()) = tokio::join!(join_all(renewals), self.masters.survey());
        renewal.proven = proven.into_inner();
        for ((node, _), result) in shares.values().zip(&mut results) {
            if let (Ok(_), Err(error)) = (&result, node.master.check_majority()) {
                *result = Err(error);
            }
        }
        for ((_, entries), result) in shares.values().zip(&results) {
            for (index, (entry, _)) in entries.iter().enumerate() {
                match result.as_ref().ok().and_then(|outcomes| outcomes.get(index)) {
                    Some(Ok(true)) => {}
                    Some(Ok(false)) => renewal.gone.push(entry.id()),
                    unconfirmed => {
                        let failure = unconfirmed
                            .map_or(result.as_ref().err(), |outcome| outcome.as_ref().err());
                        renewal.failure = renewal.failure.or_else(|| failure.cloned());
                        renewal.unconfirmed.push(entry.id());
                    }
                }
            }
        }
        if !renewal.unconfirmed.is_empty() || results.iter().any(Result::is_err) {
            self.masters.refresh_soon();
        }
        // One node that answers keeps the session, and with it the entries on that node.
        results.into_iter().reduce(Result::or).transpose()?;
        self.remove_late_joins();
        Ok(renewal)
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        if !self.config.is_read_only() {
            return protocol::stored(self.run(Op::Read(name.to_owned())).await?.0);
        }
        let read = async {
            let link = self.masters.of(name)?.master.link().await?;
            link.request(self.config.timeouts.request, read_only::read(&self.config, &link, name))
                .await
        };
        read.await.inspect_err(|_| self.masters.refresh_soon())
    }

    async fn watch(&self, name: &str) -> Result<BoxFuture<'static, ()>> {
        let (id, changed) = self.wakeups.watch(name)?;
        let (reply, link) = match self.run(Op::Watch(name.to_owned(), id)).await {
            // Signing up for messages is a write.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Ok(Box::pin(sleep(POLL)));
            }
            signed_up => signed_up?,
        };
        let look_again = Duration::from_millis(protocol::number(&reply)?);
        let look_again = if link.deafness.is_none() { look_again } else { look_again.min(POLL) };
        Ok(Box::pin(async move {
            tokio::select! {
                () = changed => {}
                () = sleep(look_again) => {}
                () = link.endpoint().closed() => {}
            }
        }))
    }

    fn can_keep(&self) -> bool {
        true
    }

    async fn keep(&self, entry: &Entry, _: Place, record: &str) -> Result<bool> {
        self.run_confirmed(entry.name(), Op::Keep(entry.clone(), record.to_owned())).await
    }

    async fn extend(&self, name: &str, stored: &Stored, duration: Duration) -> Result<bool> {
        self.check_keep(name, duration).await?;
        self.run_confirmed(name, Op::Extend(name.to_owned(), stored.clone(), duration)).await
    }

    async fn revoke(
        &self,
        name: &str,
        stored: &Stored,
        record: &str,
        ttl: Duration,
    ) -> Result<bool> {
        let op = Op::Revoke(name.to_owned(), stored.clone(), record.to_owned(), ttl);
        Ok(protocol::number(&self.run(op).await?.0)? == 1)
    }

    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool> {
        let (reply, _) = self.run(Op::Evict(name.to_owned(), stored.clone())).await?;
        Ok(protocol::number(&reply)? == 1)
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let nodes = self.masters.all();
        let names = try_join_all(nodes.iter().map(|node| self.names_on(node, prefix))).await;
        Ok(names.inspect_err(|_| self.masters.refresh_soon())?.concat())
    }

    async fn close(&self) -> Result<()> {
        Ok(())
    }
}
