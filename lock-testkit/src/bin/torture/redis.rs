//! Finds Redis masters and forces failovers. Any member may be down or frozen, so nothing here
//! waits long or insists on an answer.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    ops::Range,
    time::Duration,
};

use fastrand::Rng;
use lock_testkit::{Backend, Servers};

pub(crate) const SENTINEL_REPLICAS: usize = 2;
/// The members that are Sentinels.
pub(crate) const SENTINELS: Range<usize> = 1 + SENTINEL_REPLICAS..4 + SENTINEL_REPLICAS;

fn ask(servers: &Servers, member: usize, command: &str) -> Option<String> {
    let mut stream = TcpStream::connect(&servers.addresses()[member]).ok()?;
    stream.set_read_timeout(Some(Duration::from_millis(300))).ok()?;
    stream.write_all(format!("{command}\r\n").as_bytes()).ok()?;
    stream.shutdown(Shutdown::Write).ok()?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).ok()?;
    Some(reply)
}

fn any_with_role(servers: &Servers, role: &str, random: &mut Rng) -> Option<usize> {
    let mut members: Vec<usize> = (0..servers.addresses().len()).collect();
    random.shuffle(&mut members);
    members
        .into_iter()
        .find(|&member| ask(servers, member, "ROLE").is_some_and(|r| r.contains(role)))
}

/// One of the members that take themselves for a master.
pub(crate) fn master(servers: &Servers, random: &mut Rng) -> Option<usize> {
    any_with_role(servers, "master", random)
}

/// Sends `commands` to some master, and returns whether it has taken the first.
pub(crate) fn tell_a_master(servers: &Servers, commands: &str, random: &mut Rng) -> bool {
    let reply = master(servers, random).and_then(|master| ask(servers, master, commands));
    reply.is_some_and(|reply| reply.starts_with("+OK"))
}

/// Has a replica promoted while its master is up. Returns whether the order was accepted.
pub(crate) fn force_failover(servers: &Servers, random: &mut Rng) -> bool {
    let reply = if servers.backend() == Backend::RedisSentinel {
        ask(servers, random.usize(SENTINELS), "SENTINEL FAILOVER main")
    } else {
        let manner = ["", "FORCE", "TAKEOVER"][random.usize(..3)];
        any_with_role(servers, "slave", random)
            .and_then(|replica| ask(servers, replica, &format!("CLUSTER FAILOVER {manner}")))
    };
    reply.is_some_and(|reply| reply.starts_with("+OK"))
}

/// Keeps some replica of a Cluster from following its master, and returns which. On one machine
/// it would never fall behind by itself, and a failover would lose no grant.
pub(crate) fn detach_replica(servers: &Servers, random: &mut Rng) -> Option<usize> {
    let replica = any_with_role(servers, "slave", random)?;
    ask(servers, replica, "CONFIG SET masterauth wrong\r\nCLIENT KILL TYPE master");
    Some(replica)
}

/// Makes a detached replica the master, with the data that it has.
pub(crate) fn promote_detached(servers: &Servers, replica: usize) {
    ask(servers, replica, "CLUSTER FAILOVER TAKEOVER\r\nCONFIG SET masterauth \"\"");
}

/// Sets the timers that a Sentinel forgets when it restarts.
pub(crate) fn tune_sentinels(servers: &Servers, random: &mut Rng) {
    // A replaced master goes on taking writes for four of these periods. 2000 is the default.
    let publish_period = if random.bool() { 200 } else { 2000 };
    // By default, a Sentinel that was frozen takes no part in failovers for the next 30 s.
    let timers = format!("tilt-period 1000 info-period 1000 publish-period {publish_period}");
    for sentinel in SENTINELS {
        ask(servers, sentinel, &format!("SENTINEL DEBUG {timers}"));
    }
}
