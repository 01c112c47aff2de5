//! Faults in which a server that stays up loses data, or its holders by force.

use std::{thread, time::Duration};

use fastrand::Rng;
use lock_any::blocking;
use lock_testkit::{Backend, Servers, Site};

use crate::{TTL, redis, worker::NAMES};

/// Empties a master, or the table. Returns whether it did.
pub(crate) fn wipe(servers: &Servers, random: &mut Rng) -> bool {
    if !servers.backend().is_store() {
        return redis::tell_a_master(servers, "FLUSHALL", random);
    }
    let database = usize::from(servers.backend() == Backend::PgBouncer);
    servers.cli(database, &["TRUNCATE lock_any"]);
    true
}

/// Has a Redis master evict all its keys, or only a few. Returns whether it did.
pub(crate) fn evict(servers: &Servers, random: &mut Rng) -> bool {
    let policy = ["allkeys-random", "volatile-ttl", "volatile-lru"][random.usize(..3)];
    let tenacity = if random.bool() { 0 } else { 100 };
    let settings = [
        &*format!("maxmemory-policy {policy}"),
        &format!("maxmemory-eviction-tenacity {tenacity}"),
        "maxmemory 1",
        "maxmemory 0",
    ]
    .map(|setting| format!("CONFIG SET {setting}"));
    redis::tell_a_master(servers, &settings.join("\r\n"), random)
}

/// A step of a fraction of the TTL, or of many.
pub(crate) fn step_clock(servers: &Servers, random: &mut Rng) {
    let ttls = if random.bool() { random.f64() } else { 1.0 + random.f64() * 100.0 };
    servers.clock().step(TTL.mul_f64(ttls).max(Duration::from_millis(1)));
}

/// Takes some name from its holders, in the background.
pub(crate) fn force_release(servers: &Servers, random: &mut Rng) {
    let (url, name) =
        (Site::at(&servers.url()).url(&crate::settings()), NAMES[random.usize(..NAMES.len())]);
    thread::spawn(move || {
        let operator = blocking::connect(&url).ok()?;
        for token in
            operator.inspect(name).ok()?.holders().iter().filter_map(|holder| holder.token())
        {
            operator.force_release(name, token).ok()?;
        }
        Some(())
    });
}
