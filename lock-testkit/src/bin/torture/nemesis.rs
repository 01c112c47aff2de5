//! Injects faults, several at a time, and heals each after a few TTLs at most.

use std::{thread, time::Duration};

use fastrand::Rng;
use lock_testkit::{Backend, Proxy, Servers};
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use crate::{
    TTL, data_loss,
    history::{Fault, History, now},
    redis::{self, SENTINELS},
    supervisor::Worker,
    worker::SLOW,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Victim {
    Worker(usize),
    Server(usize),
    /// A Cluster's replica that falls behind, and is promoted when its time is up.
    Replica(usize),
}

/// A fault that is in force.
struct Active {
    victim: Victim,
    until: Duration,
}

pub(crate) struct Nemesis<'a> {
    servers: &'a Servers,
    pub(crate) workers: Vec<Worker>,
    history: &'a Mutex<History>,
    random: Rng,
    active: Vec<Active>,
    /// When the last fault on a server ends, or ended.
    servers_healed: Duration,
}

impl<'a> Nemesis<'a> {
    pub(crate) fn new(
        servers: &'a Servers,
        mut workers: Vec<Worker>,
        history: &'a Mutex<History>,
        seed: u64,
    ) -> Self {
        let mut random = Rng::with_seed(seed);
        for worker in &mut workers {
            worker.heal(random.u64(..));
        }
        Self { servers, workers, history, random, active: Vec::new(), servers_healed: now() }
    }

    /// Waits a moment, healing what is due, and then injects one fault if there is room for it.
    pub(crate) fn strike(&mut self) {
        let next = now() + self.ttls(0.1, 0.6);
        while now() < next {
            self.heal_due(now());
            thread::sleep(Duration::from_millis(20));
        }
        // Servers that are always down or recovering grant nothing, and a run then proves nothing.
        // So they are mostly left alone until they have served for a while.
        let chance = if self.servers_have_recovered() { 0.6 } else { 0.04 };
        if self.random.f64() < chance && !self.servers.addresses().is_empty() {
            if !(self.can_forget() && self.random.bool() && self.lose_data()) {
                self.strike_servers();
            }
        } else if self.random.u8(..8) == 0 {
            data_loss::force_release(self.servers, &mut self.random);
            self.note("forced release", Duration::ZERO);
        } else {
            self.strike_worker();
        }
    }

    pub(crate) fn heal_all(&mut self) {
        self.heal_due(Duration::MAX);
    }

    fn servers_have_recovered(&self) -> bool {
        let history = self.history.lock();
        let since = history.holds.iter().rev().take_while(|h| h.valid.start > self.servers_healed);
        since.last().is_some_and(|first| now() > first.valid.start + TTL)
    }

    fn strike_worker(&mut self) {
        let Some(index) = self.pick_worker() else { return };
        // Half of the faults are short enough for a guard to live through.
        let length = if self.random.bool() { self.ttls(0.0, 0.33) } else { self.ttls(0.33, 2.0) };
        let (at, worker) = (now(), &mut self.workers[index]);
        let on_links = |fault: fn(&Proxy), kind| {
            worker.proxies.iter().for_each(fault);
            kind
        };
        let first_kind = if worker.proxies.is_empty() { 8 } else { 0 };
        let kind = match self.random.u8(first_kind..13) {
            0 | 1 => on_links(Proxy::cut, "link cut"),
            2 | 3 => on_links(Proxy::freeze, "link frozen"),
            4 => on_links(Proxy::strand, "link stranded"),
            5 => on_links(Proxy::drop_replies, "replies dropped"),
            6 => on_links(|proxy| proxy.delay(TTL / 25), "link delayed"),
            7 => {
                worker.proxies[self.random.usize(..worker.proxies.len())].freeze();
                "link to one server frozen"
            }
            8 | 9 => {
                worker.kill();
                "worker killed"
            }
            _ => {
                worker.signal(Signal::SIGSTOP);
                "worker stopped"
            }
        };
        self.record(kind, Victim::Worker(index), at, length);
    }

    /// One that has no fault yet. Half of the time, that is the last holder of a slow name.
    fn pick_worker(&mut self) -> Option<usize> {
        let name = SLOW[self.random.usize(..SLOW.len())];
        let holder = self.history.lock().holds.iter().rfind(|h| h.name == name).map(|h| h.worker);
        let healthy: Vec<usize> =
            (0..self.workers.len()).filter(|&index| !self.suffers(Victim::Worker(index))).collect();
        match holder {
            Some(holder) if healthy.contains(&holder) && self.random.bool() => Some(holder),
            _ => self.random.choice(healthy),
        }
    }

    fn can_forget(&self) -> bool {
        !matches!(self.servers.backend(), Backend::ZooKeeper | Backend::Etcd | Backend::Kubernetes)
    }

    /// Has the servers lose data, or steps their clock. Returns false if they are in no state for that.
    fn lose_data(&mut self) -> bool {
        let (servers, backend) = (self.servers, self.servers.backend());
        let is_alone = servers.addresses().len() == 1;
        // No client can see a step that cuts short the wait for an earlier loss.
        if !self.servers_have_recovered() || !self.are_servers_up() {
            return false;
        }
        match self.random.u8(..if is_alone { 10 } else { 6 }) {
            0 | 1 => {
                data_loss::step_clock(servers, &mut self.random);
                self.note("clock stepped", TTL / 10);
            }
            2 | 3 if !backend.is_store() && data_loss::evict(servers, &mut self.random) => {
                self.note("keys evicted", TTL)
            }
            2..6 if data_loss::wipe(servers, &mut self.random) => self.note("data wiped", TTL),
            6.. => {
                servers.back_up();
                thread::sleep(self.ttls(0.1, 1.0));
                let (at, is_failover) = (now(), backend.is_store() && self.random.bool());
                servers.restore(is_failover);
                let kind =
                    if is_failover { "failover that lost data" } else { "old snapshot restored" };
                self.record(kind, Victim::Server(0), at, Duration::ZERO);
            }
            _ => return false,
        }
        true
    }

    /// Records a fault that needs no healing, and from which the servers recover within `length`.
    fn note(&mut self, kind: &'static str, length: Duration) {
        let at = now();
        println!("{at:.3?}: {kind}");
        if !length.is_zero() {
            self.servers_healed = self.servers_healed.max(at + length);
        }
        self.history.lock().faults.push(Fault { kind, during: at..at + length });
    }

    fn are_servers_up(&self) -> bool {
        self.active.iter().all(|fault| matches!(fault.victim, Victim::Worker(_)))
    }

    fn strike_servers(&mut self) {
        let backend = self.servers.backend();
        if backend == Backend::RedisSentinel {
            redis::tune_sentinels(self.servers, &mut self.random);
        }
        let anyone = self.random.usize(..self.servers.addresses().len());
        let sentinel = self.random.usize(SENTINELS);
        let any_length = self.ttls(0.0, 2.0);
        // A master that is back before it is missed has lost its data, and is not replaced.
        let brief_or_long =
            if self.random.bool() { self.ttls(0.0, 0.4) } else { self.ttls(1.0, 2.5) };
        match (backend, self.random.u8(..10)) {
            (Backend::Redis, 0..6) => self.kill("server killed", Some(0), any_length / 4),
            (Backend::Redis, _) => self.freeze("server frozen", Some(0), any_length),

            (Backend::RedisSentinel | Backend::RedisCluster, 0..3) => self.force_failover(),
            (Backend::RedisSentinel | Backend::RedisCluster, 3..5) => {
                let master = redis::master(self.servers, &mut self.random);
                self.kill("master killed", master, brief_or_long);
            }
            (Backend::RedisSentinel | Backend::RedisCluster, 5..7) => {
                let master = redis::master(self.servers, &mut self.random);
                self.freeze("master frozen", master, brief_or_long);
            }
            (Backend::RedisCluster, 7..9) => self.promote_stale_replica(),
            (Backend::RedisSentinel, 7) => self.kill("Sentinel killed", Some(sentinel), any_length),
            (Backend::RedisSentinel, 8) => {
                self.freeze("Sentinel frozen", Some(sentinel), any_length);
            }

            (Backend::ZooKeeper | Backend::Etcd, 0..6) => {
                // Long enough for it to take every session for expired when it goes on.
                let length = self.ttls(1.05, 1.5);
                self.freeze("leader frozen", self.leader(), length);
            }
            (Backend::ZooKeeper | Backend::Etcd, 6..8) => {
                self.kill("leader killed", self.leader(), any_length);
            }

            _ if self.random.bool() => self.kill("server killed", Some(anyone), any_length),
            _ => self.freeze("server frozen", Some(anyone), any_length),
        }
    }

    /// Unknown while a member has a fault: a frozen one would keep the question waiting.
    fn leader(&self) -> Option<usize> {
        if self.are_servers_up() { self.servers.leader() } else { None }
    }

    fn kill(&mut self, kind: &'static str, member: Option<usize>, length: Duration) {
        if let Some(member) = member.filter(|&member| !self.suffers(Victim::Server(member))) {
            let at = now();
            self.servers.kill(member);
            self.record(kind, Victim::Server(member), at, length);
        }
    }

    fn freeze(&mut self, kind: &'static str, member: Option<usize>, length: Duration) {
        if let Some(member) = member.filter(|&member| !self.suffers(Victim::Server(member))) {
            let at = now();
            self.servers.freeze(member);
            self.record(kind, Victim::Server(member), at, length);
        }
    }

    fn force_failover(&mut self) {
        if !redis::force_failover(self.servers, &mut self.random) {
            return;
        }
        self.note("forced failover", TTL);
        if self.servers.backend() == Backend::RedisSentinel && self.random.bool() {
            self.hide_sentinels();
        }
    }

    fn promote_stale_replica(&mut self) {
        // After a TTL, every lock that the replica knew of has expired there.
        let (at, length) = (now(), self.ttls(0.8, 1.5));
        if let Some(replica) = redis::detach_replica(self.servers, &mut self.random) {
            self.record("stale replica promoted", Victim::Replica(replica), at, length);
        }
    }

    /// Leaves a worker with the old master, and nobody to tell it of the new one.
    fn hide_sentinels(&mut self) {
        let Some(index) = self.pick_worker() else { return };
        let (at, length) = (now(), self.ttls(1.5, 3.5));
        self.workers[index].proxies[SENTINELS].iter().for_each(Proxy::freeze);
        self.record("links to the Sentinels frozen", Victim::Worker(index), at, length);
    }

    fn record(&mut self, kind: &'static str, victim: Victim, at: Duration, length: Duration) {
        println!("{at:.3?}: {kind}, {victim:?}, for {length:.2?}");
        let until = at + length;
        if !matches!(victim, Victim::Worker(_)) {
            self.servers_healed = self.servers_healed.max(until);
        }
        self.active.push(Active { victim, until });
        self.history.lock().faults.push(Fault { kind, during: at..until });
    }

    fn heal_due(&mut self, at: Duration) {
        for fault in self.active.extract_if(.., |fault| fault.until <= at) {
            match fault.victim {
                Victim::Server(member) => {
                    self.servers.thaw(member);
                    self.servers.launch(member);
                }
                Victim::Replica(member) => redis::promote_detached(self.servers, member),
                Victim::Worker(index) => self.workers[index].heal(self.random.u64(..)),
            }
        }
    }

    fn suffers(&self, victim: Victim) -> bool {
        self.active.iter().any(|fault| fault.victim == victim)
    }

    /// A random time between these multiples of the TTL.
    fn ttls(&mut self, least: f64, most: f64) -> Duration {
        TTL.mul_f64(least + self.random.f64() * (most - least))
    }
}
