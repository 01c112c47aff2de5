//! Judges each grant of a run against the holds that exist at that instant.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{TTL, network::Log};
use crate::api::{Guard, Mode, Token};

/// The checker of one name.
pub(super) struct Checker {
    log: Log,
    holds: Vec<Hold>,
    top: Option<Token>,
    top_exclusive: Option<Token>,
    /// The entries that an operator has tried to remove, by sequence.
    targets: Vec<u64>,
    /// When each forced release was confirmed.
    evicted: BTreeMap<Token, Instant>,
}

#[derive(Debug)]
struct Hold {
    mode: Mode,
    token: Token,
    /// Until it is released.
    guard: Option<Arc<Guard>>,
    kept_until: Option<Instant>,
}

impl Hold {
    fn is_held(&self) -> bool {
        self.guard.as_ref().is_some_and(|guard| guard.is_held())
            || self.kept_until.is_some_and(|until| Instant::now() < until)
    }
}

impl Checker {
    pub(super) fn new(log: Log) -> Self {
        let (holds, targets, evicted) = Default::default();
        Self { log, holds, top: None, top_exclusive: None, targets, evicted }
    }

    /// `kept_for` is the least time for which the hold must last from now, whatever its holder does.
    pub(super) fn granted(&mut self, guard: Guard, kept_for: Option<Duration>) -> Arc<Guard> {
        let (mode, token) = (guard.mode(), guard.token());
        self.log.write(format_args!("granted {} {mode} {token}", guard.name()));
        self.holds.retain(|hold| hold.guard.is_some() || hold.is_held());
        self.check(mode, token);
        let (guard, kept_until) = (Arc::new(guard), kept_for.map(|time| Instant::now() + time));
        self.holds.push(Hold { mode, token, guard: Some(guard.clone()), kept_until });
        guard
    }

    fn check(&mut self, mode: Mode, token: Token) {
        let is_exclusive = mode == Mode::Exclusive;
        // A forced release ends a keep, and a guard only once that is lost.
        let is_protected = |hold: &&Hold| {
            hold.guard.as_ref().is_some_and(|guard| guard.is_held())
                || !self.targets.contains(&hold.token.sequence())
        };
        let others: Vec<&Hold> =
            self.holds.iter().filter(|hold| hold.is_held()).filter(is_protected).collect();
        let conflicts = others.iter().any(|other| is_exclusive || other.mode == Mode::Exclusive);
        let ahead = others.iter().filter(|other| other.token < token).count();
        assert!(!conflicts && ahead < mode.limit(), "two holders: {mode} {token} and {others:?}");

        let rival = if is_exclusive { self.top } else { self.top_exclusive };
        assert!(Some(token) > rival, "a token fell: {token} after {rival:?}");
        self.top = self.top.max(Some(token));
        if is_exclusive {
            self.top_exclusive = Some(token);
        }
    }

    /// Gives the guard back to its holder, who is about to release it.
    pub(super) fn finished(&mut self, guard: Arc<Guard>) -> Guard {
        self.log.write(format_args!("finished {} {}", guard.name(), guard.token()));
        if !guard.is_held() {
            self.log.reach("lost guard");
        }
        if self.evicted.get(&guard.token()).is_some_and(|at| at.elapsed() >= TTL) {
            assert!(!guard.is_held(), "{guard:?} was not told of its forced release");
            self.log.reach("evicted holder");
        }
        for hold in &mut self.holds {
            hold.guard.take_if(|other| Arc::ptr_eq(other, &guard));
        }
        Arc::into_inner(guard).unwrap()
    }

    pub(super) fn extended(&mut self, token: Token, until: Instant) {
        // A keep that no caller got is withdrawn, however long it is.
        let kept = self.holds.iter_mut().find(|hold| hold.token == token);
        if let Some(hold) = kept {
            hold.kept_until = hold.kept_until.max(Some(until));
            self.log.reach("extended keep");
        }
    }

    pub(super) fn evicting(&mut self, token: Token) {
        self.targets.push(token.sequence());
    }

    pub(super) fn evicted(&mut self, token: Token) {
        self.evicted.insert(token, Instant::now());
    }
}
