//! Injects faults, several at a time, and heals each after up to two TTLs.

use std::{thread, time::Duration};

use fastrand::Rng;
use lock_testkit::{Backend, Proxy, Servers};
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use crate::{
    TTL,
    history::{History, now},
    supervisor::Worker,
    worker::SLOW,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Victim {
    Worker(usize),
    Server(usize),
}

pub(crate) struct Nemesis<'a> {
    servers: &'a Servers,
    pub(crate) workers: Vec<Worker>,
    history: &'a Mutex<History>,
    random: Rng,
    /// Who suffers, and until when.
    wounds: Vec<(Victim, Duration)>,
    redis_killed: Option<Duration>,
    /// Members that, if they led, may revoke live leases when they go on.
    frozen_etcd: Vec<usize>,
}

impl<'a> Nemesis<'a> {
    pub(crate) fn new(
        servers: &'a Servers,
        mut workers: Vec<Worker>,
        history: &'a Mutex<History>,
        seed: u64,
    ) -> Self {
        let mut random = Rng::with_seed(seed);
        workers.iter_mut().for_each(|worker| worker.start(random.u64(..)));
        Self {
            servers,
            workers,
            history,
            random,
            wounds: Vec::new(),
            redis_killed: None,
            frozen_etcd: Vec::new(),
        }
    }

    /// Waits a moment, healing what is due, and then injects one fault.
    pub(crate) fn strike(&mut self) {
        let next = now() + TTL.mul_f64(0.25 + self.random.f64());
        while now() < next {
            self.heal_due(now());
            thread::sleep(Duration::from_millis(10));
        }
        let (kind, aimed, pick) =
            (self.random.u8(..16), self.random.bool(), self.random.usize(..60));
        let length = TTL.mul_f64(self.random.f64() * 2.0);
        let victim = if kind < 12 {
            let history = self.history.lock();
            let holder =
                history.holds.iter().rfind(|hold| hold.name == SLOW).map(|hold| hold.worker);
            Victim::Worker(holder.filter(|_| aimed).unwrap_or(pick % self.workers.len()))
        } else {
            // A frozen member would keep the question for the leader waiting.
            let all_up = self.wounds.iter().all(|(victim, ..)| matches!(victim, Victim::Worker(_)));
            let leader = (aimed && all_up).then(|| self.servers.leader()).flatten();
            Victim::Server(leader.unwrap_or(pick % self.servers.addresses().len()))
        };
        if self.wounds.iter().all(|(wounded, ..)| *wounded != victim) {
            let fault = self.wound(victim, kind);
            println!("{:.3?}: {fault}, {victim:?}", now());
            *self.history.lock().faults.entry(fault).or_default() += 1;
            // Redis is back within the TTL more often, which is when losing its data matters.
            let length =
                if self.redis_killed.is_some() && kind >= 12 { length / 4 } else { length };
            self.wounds.push((victim, now() + length));
        }
    }

    pub(crate) fn heal_all(&mut self) {
        self.heal_due(Duration::MAX);
    }

    fn wound(&mut self, victim: Victim, kind: u8) -> &'static str {
        let worker = match victim {
            Victim::Worker(index) => &mut self.workers[index],
            Victim::Server(member) if kind == 12 => {
                self.servers.freeze(member);
                self.frozen_etcd
                    .extend((self.servers.backend() == Backend::Etcd).then_some(member));
                return "server frozen";
            }
            Victim::Server(member) => {
                self.redis_killed = (self.servers.backend() == Backend::Redis).then(now);
                self.servers.kill(member);
                return "server killed";
            }
        };
        let (name, fault): (_, fn(&Proxy)) = match kind {
            0 | 1 => ("link cut", Proxy::cut),
            2 | 3 => ("link frozen", Proxy::freeze),
            4 => ("link stranded", Proxy::strand),
            5 => ("replies dropped", Proxy::drop_replies),
            6 => ("link delayed", |proxy| proxy.delay(TTL / 25)),
            7 | 8 => {
                worker.kill();
                return "worker killed";
            }
            _ => {
                worker.process.iter().for_each(|(process, _)| process.signal(Signal::SIGSTOP));
                return "worker stopped";
            }
        };
        worker.proxies.iter().for_each(fault);
        name
    }

    fn heal_due(&mut self, at: Duration) {
        for (victim, ..) in self.wounds.extract_if(.., |(.., until)| *until <= at) {
            match victim {
                Victim::Server(member) => {
                    let thawed = self
                        .frozen_etcd
                        .extract_if(.., |frozen| *frozen == member)
                        .map(|_| now())
                        .last();
                    self.servers.thaw(member);
                    self.servers.launch(member);
                    self.history
                        .lock()
                        .wipes
                        .extend(self.redis_killed.take().or(thawed).map(|since| since..now()));
                }
                Victim::Worker(index) => {
                    let worker = &mut self.workers[index];
                    worker.proxies.iter().for_each(Proxy::heal);
                    match &worker.process {
                        Some((process, _)) => process.signal(Signal::SIGCONT),
                        None => worker.start(self.random.u64(..)),
                    }
                }
            }
        }
    }
}
