//! The leases that a session's keys are on.
//!
//! A lease is trusted only in the Raft term in which it was granted. A leader that was frozen and
//! goes on revokes every lease that has run out by its own count, although its successor has
//! renewed it. So after an election the session gets new leases, and moves its keys to them.
//!
//! Keys are spread over several leases, one to a slot, because with authentication the server
//! checks every key of a lease on each put.

use std::time::Duration;

use etcd_client::LeaseGrantOptions;
use lock_core::{Result, driver::util::Link};
use parking_lot::Mutex;

use crate::{
    connection::Connection,
    error::{classify, malformed},
    protocol::{FIRST_KEEP_LEASE, whole_seconds},
};

const KEYS_PER_LEASE: usize = 256;

pub(crate) struct Leases {
    /// The session chooses its ids and counts up from here, so a later lease has a greater id.
    pub(crate) first: i64,
    pub(crate) ttl: Duration,
    state: Mutex<State>,
    /// Locked while leases are being granted.
    granting: tokio::sync::Mutex<()>,
}

struct State {
    next_id: i64,
    /// A term that had begun before any of the leases was granted.
    term: u64,
    /// By slot.
    ids: Vec<i64>,
    /// How many entries each slot has. The last slots may have no lease yet.
    loads: Vec<usize>,
}

impl Leases {
    pub(crate) async fn grant_first(link: &Connection, ttl: Duration) -> Result<Self> {
        let first = fastrand::i64(1..FIRST_KEEP_LEASE / 2);
        let ttl = grant(link, first, ttl).await?;
        let state = State { next_id: first + 1, term: link.term, ids: vec![first], loads: vec![0] };
        Ok(Self { first, ttl, state: Mutex::new(state), granting: tokio::sync::Mutex::default() })
    }

    pub(crate) fn term(&self) -> u64 {
        self.state.lock().term
    }

    pub(crate) fn ids(&self) -> Vec<i64> {
        self.state.lock().ids.clone()
    }

    /// Every lease that was asked for before this call. A renewal vouches for them all, so it must
    /// not miss one whose grant is still on its way back.
    pub(crate) async fn ids_to_renew(&self) -> Vec<i64> {
        let _granting = self.granting.lock().await;
        self.ids()
    }

    /// The slot's lease, if it has one.
    pub(crate) fn id(&self, slot: usize) -> Option<i64> {
        self.state.lock().ids.get(slot).copied()
    }

    /// A slot that can take one more entry.
    pub(crate) fn take_slot(&self) -> usize {
        let loads = &mut self.state.lock().loads;
        let slot = loads.iter().position(|load| *load < KEYS_PER_LEASE).unwrap_or(loads.len());
        loads.resize(loads.len().max(slot + 1), 0);
        loads[slot] += 1;
        slot
    }

    pub(crate) fn give_back(&self, slot: usize) {
        if let Some(load) = self.state.lock().loads.get_mut(slot) {
            *load -= 1;
        }
    }

    /// Lets the leases of the last slots expire, if those are empty.
    pub(crate) fn drop_unused(&self) {
        let Ok(_granting) = self.granting.try_lock() else { return };
        let State { ids, loads, .. } = &mut *self.state.lock();
        loads.truncate(loads.iter().rposition(|load| *load > 0).unwrap_or(0) + 1);
        ids.truncate(loads.len());
    }

    /// The slot's lease, which is granted if need be.
    pub(crate) async fn get(
        &self,
        link: &Link<Connection>,
        limit: Duration,
        slot: usize,
    ) -> Result<i64> {
        loop {
            if let Some(id) = self.id(slot) {
                return Ok(id);
            }
            let _granting = self.granting.lock().await;
            if self.id(slot).is_none() {
                let id = self.next_id();
                link.request(limit, grant(link, id, self.ttl)).await?;
                self.state.lock().ids.push(id);
            }
        }
    }

    /// Gives every slot a new lease. The caller moves the keys, and the old leases expire.
    pub(crate) async fn replace(&self, link: &Link<Connection>, limit: Duration) -> Result<()> {
        let _granting = link.call(limit, self.granting.lock()).await?;
        let ids: Vec<i64> = self.ids().iter().map(|_| self.next_id()).collect();
        let grants: Vec<_> = ids.iter().map(|id| grant(link, *id, self.ttl)).collect();
        for granted in link.call_all(limit, grants).await? {
            link.close_if_unavailable(granted)?;
        }
        // A reply's term may be later than that of its grant, so the one from before counts.
        let mut state = self.state.lock();
        (state.ids, state.term) = (ids, link.term);
        Ok(())
    }

    fn next_id(&self) -> i64 {
        let mut state = self.state.lock();
        state.next_id += 1;
        state.next_id - 1
    }
}

/// Returns the TTL that the server granted.
async fn grant(link: &Connection, id: i64, ttl: Duration) -> Result<Duration> {
    let options = LeaseGrantOptions::new().with_id(id);
    let granted = link.leases().grant(whole_seconds(ttl), Some(options)).await.map_err(classify)?;
    Ok(Duration::from_secs(u32::try_from(granted.ttl()).map_err(|_| malformed())?.into()))
}
