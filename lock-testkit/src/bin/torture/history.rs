//! What happened, on the machine's one monotonic clock, and the resource that the workers share.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    time::Duration,
};

use nix::time::{ClockId, clock_gettime};

/// The same in every process.
pub(crate) fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap().into()
}

/// A guard, from just after its grant until just before it last said that it was held.
#[derive(Clone, Debug)]
pub(crate) struct Hold {
    pub(crate) worker: usize,
    pub(crate) name: String,
    /// 1 if exclusive, and `u32::MAX` if shared.
    pub(crate) limit: u32,
    pub(crate) token: u64,
    pub(crate) valid: Range<Duration>,
}

#[derive(Debug)]
pub(crate) struct Fault {
    pub(crate) kind: &'static str,
    pub(crate) during: Range<Duration>,
}

/// A counter that refuses a token lower than one it has seen, for reads as for writes.
#[derive(Debug, Default)]
pub(crate) struct Counter {
    fence: u64,
    pub(crate) value: u64,
    pub(crate) writes: u64,
    pub(crate) refusals: u64,
}

impl Counter {
    fn admits(&mut self, token: u64) -> bool {
        self.fence = self.fence.max(token);
        self.refusals += u64::from(token < self.fence);
        token == self.fence
    }
}

#[derive(Debug, Default)]
pub(crate) struct History {
    pub(crate) holds: Vec<Hold>,
    /// The index of each task's newest hold.
    newest: HashMap<(usize, String), usize>,
    pub(crate) counters: BTreeMap<String, Counter>,
    pub(crate) losses: u64,
    pub(crate) faults: Vec<Fault>,
    /// How many bursts of each kind the bystanders began, counting each worker's.
    pub(crate) bursts: BTreeMap<String, u64>,
    pub(crate) bystander_grants: u64,
    /// What went wrong in plain sight: a stuck lock, a crash, an unexpected error.
    pub(crate) failures: Vec<(&'static str, String)>,
}

impl History {
    /// Takes a line from a worker, and returns the answer if it needs one.
    pub(crate) fn hear(&mut self, worker: usize, line: &str) -> Option<String> {
        let number = |word: &str| word.parse::<u64>().unwrap();
        let time = |word: &str| Duration::from_nanos(number(word));
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["granted", task, name, limit, token, at] => {
                self.newest.insert((worker, task.to_owned()), self.holds.len());
                let (name, limit, token) = (name.to_owned(), limit.parse().unwrap(), number(token));
                self.holds.push(Hold { worker, name, limit, token, valid: time(at)..time(at) });
            }
            ["held", task, at] => {
                self.holds[self.newest[&(worker, task.to_owned())]].valid.end = time(at)
            }
            ["lost"] => self.losses += 1,
            ["burst", kind] => *self.bursts.entry(kind.to_owned()).or_default() += 1,
            ["bystanders", granted] => self.bystander_grants += number(granted),
            ["read", name, token] => {
                let counter = self.counters.entry(name.to_owned()).or_default();
                return Some(if counter.admits(number(token)) {
                    counter.value.to_string()
                } else {
                    String::new()
                });
            }
            ["write", name, token, value] => {
                let counter = self.counters.entry(name.to_owned()).or_default();
                if counter.admits(number(token)) {
                    (counter.value, counter.writes) = (number(value), counter.writes + 1);
                }
            }
            _ => self.failures.push(("error", format!("worker {worker}: {line}"))),
        }
        None
    }
}
