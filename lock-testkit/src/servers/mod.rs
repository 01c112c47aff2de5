//! Throw-away servers: free ports on 127.0.0.1, temporary folders, and stopped by process id.

mod backend;
mod backup;
mod clock;
mod etcd;
mod kubernetes;
mod mysql;
mod postgres;
mod redis;
mod shared;
mod sqlite;
mod zookeeper;

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    path::PathBuf,
    process::Stdio,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use parking_lot::Mutex;
use tempfile::TempDir;

use self::backend::Recipe;
pub use self::{backend::Backend, clock::Clock};
use crate::{Certificates, Port, Process, Proxy, wait::DEFAULT_DEADLINE};

/// How long a Redis seems to have been up. It is above every TTL, so that none has to be waited out.
const REDIS_UPTIME: Duration = Duration::from_hours(48);

/// What to start.
#[derive(Clone, Debug)]
#[must_use]
pub struct Setup {
    backend: Backend,
    members: usize,
    replicas: usize,
    config: Vec<String>,
    tls: Option<(Arc<Certificates>, bool)>,
    stock: bool,
    proxied_follower: bool,
    /// With a clock of their own, how long the servers seem to have been up once they serve.
    uptime: Option<Duration>,
}

impl Setup {
    /// The fewest members that the backend needs.
    pub fn new(backend: Backend) -> Self {
        let members = match backend {
            Backend::RedisCluster => 3,
            Backend::RedisSentinel => 5,
            Backend::PgBouncer | Backend::Kubernetes => 2,
            Backend::Sqlite => 0,
            _ => 1,
        };
        Self {
            backend,
            members,
            replicas: usize::from(backend == Backend::RedisSentinel),
            config: Vec::new(),
            tls: None,
            stock: false,
            proxied_follower: false,
            uptime: backend.scheme().starts_with("redis").then_some(REDIS_UPTIME),
        }
    }

    /// How many members a ZooKeeper or etcd cluster has.
    pub fn members(mut self, members: usize) -> Self {
        self.members = members;
        self
    }

    /// How many replicas each Redis master has: by default one under Sentinel, and none in a Cluster.
    /// In a Cluster, member `m` starts as a replica of member `m % 3`.
    pub fn replicas(mut self, replicas: usize) -> Self {
        let replicated = matches!(self.backend, Backend::RedisSentinel | Backend::RedisCluster);
        assert!(replicated, "{:?} has no replicas", self.backend);
        self.replicas = replicas;
        self
    }

    /// Adds a line to the configuration file; for etcd, MySQL and Kubernetes, a flag.
    pub fn config(mut self, line: &str) -> Self {
        self.config.push(line.to_owned());
        self
    }

    /// Also serves TLS, on [`Servers::tls_url`]. If `mutual`, clients need a certificate.
    #[doc(hidden)]
    pub fn tls(mut self, certificates: Arc<Certificates>, mutual: bool) -> Self {
        self.tls = Some((certificates, mutual));
        self
    }

    /// Leaves the server's timers and its JVM as they are shipped, for benchmarks.
    #[doc(hidden)]
    pub fn stock(mut self) -> Self {
        (self.stock, self.uptime) = (true, None);
        self
    }

    /// Gives the servers a [clock](Servers::clock) of their own, and has them seem to have been up for
    /// this long. Without it, Redis has one, and has been up for two days.
    #[doc(hidden)]
    pub fn uptime(mut self, uptime: Duration) -> Self {
        self.uptime = Some(uptime);
        self
    }

    /// Has ZooKeeper's first member, a follower, reach its leader through [`Servers::peer_proxies`].
    #[doc(hidden)]
    pub fn proxied_follower(mut self) -> Self {
        self.proxied_follower = true;
        self
    }

    /// Starts the servers, and blocks until they serve.
    pub fn start(self) -> Servers {
        let folder = TempDir::with_prefix("lock-testkit-").unwrap();
        let member = |index| {
            let home = folder.path().join(format!("{index}"));
            fs::create_dir(&home).unwrap();
            let (client, peer) = Port::reserve_with_bus();
            let (tls, election) = Port::reserve_with_bus();
            Member { process: Mutex::new(None), home, client, tls, peer, election }
        };
        let members: Vec<Member> = (0..self.processes()).map(member).collect();
        let proxied = members.iter().filter(|_| self.proxied_follower);
        let peer_proxies = proxied.map(|member| Proxy::to(&member.peer.address())).collect();
        let clock = self.uptime.map(|uptime| Clock::behind_by(uptime, folder.path()));
        let servers = Servers { setup: self, members, peer_proxies, folder, clock };
        servers.recipe().prepare(&servers);
        (0..servers.members.len()).for_each(|member| servers.launch(member));
        servers.wait_until_serving();
        if let Some(uptime) = servers.setup.uptime {
            servers.clock().step(uptime);
        }
        servers.recipe().form(&servers);
        servers
    }

    fn processes(&self) -> usize {
        match self.backend {
            Backend::RedisCluster => self.members * (1 + self.replicas),
            // `members` includes one replica.
            Backend::RedisSentinel => self.members - 1 + self.replicas,
            _ => self.members,
        }
    }

    fn first_sentinel(&self) -> usize {
        1 + self.replicas
    }
}

#[derive(Debug)]
struct Member {
    process: Mutex<Option<Process>>,
    home: PathBuf,
    client: Port,
    tls: Port,
    peer: Port,
    election: Port,
}

impl Member {
    /// Sends `request`, and reads until the server closes the connection.
    fn ask(&self, request: &str, then_hang_up: bool) -> Option<String> {
        self.ask_within(DEFAULT_DEADLINE, request, then_hang_up)
    }

    /// As [`Self::ask`], of a member that may be frozen.
    fn ask_briefly(&self, request: &str, then_hang_up: bool) -> Option<String> {
        self.ask_within(Duration::from_secs(2), request, then_hang_up)
    }

    fn ask_within(&self, limit: Duration, request: &str, then_hang_up: bool) -> Option<String> {
        let mut stream = TcpStream::connect(self.client.address()).ok()?;
        stream.set_read_timeout(Some(limit)).ok()?;
        stream.write_all(request.as_bytes()).ok()?;
        if then_hang_up {
            stream.shutdown(Shutdown::Write).ok()?;
        }
        let mut reply = String::new();
        stream.read_to_string(&mut reply).ok().map(|_| reply)
    }
}

/// The number that follows `label` at the start of a line.
fn figure(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(label))?.trim().parse().ok()
}

/// Running servers. They are killed, and their data removed, when this is dropped.
#[derive(Debug)]
pub struct Servers {
    setup: Setup,
    members: Vec<Member>,
    peer_proxies: Vec<Proxy>,
    folder: TempDir,
    clock: Option<Clock>,
}

impl Drop for Servers {
    fn drop(&mut self) {
        for member in 0..self.members.len() {
            self.kill(member);
        }
    }
}

impl Servers {
    /// Starts [`Setup::new`].
    pub fn start(backend: Backend) -> Self {
        Setup::new(backend).start()
    }

    /// What kind of server these are.
    pub fn backend(&self) -> Backend {
        self.setup.backend
    }

    /// The lock URL, with no settings but those that it needs.
    pub fn url(&self) -> String {
        self.recipe().url(self, &self.addresses())
    }

    /// As [`Self::url`], for the TLS ports.
    #[doc(hidden)]
    pub fn tls_url(&self) -> String {
        let addresses: Vec<_> = self.members.iter().map(|member| member.tls.address()).collect();
        self.recipe().url(self, &addresses)
    }

    /// A proxy in front of each member, and the lock URL that leads through them.
    ///
    /// Where a Sentinel or a Cluster node names a member, these proxies put in the address of that
    /// member's proxy. So a client of this URL reaches no server directly, while the servers and
    /// other clients do not notice its faults. Each call makes new proxies.
    pub fn proxied(&self) -> (String, Vec<Proxy>) {
        // Clients of a store reach only the first member.
        let reached = if self.backend().is_store() { 1 } else { usize::MAX };
        let ports: Vec<Port> = self.members.iter().take(reached).map(|_| Port::reserve()).collect();
        let pairs = self.members.iter().zip(&ports);
        let rewrites: Vec<_> = match self.backend() {
            Backend::RedisSentinel | Backend::RedisCluster => {
                pairs.flat_map(|(member, proxy)| redis::rewrites(&member.client, proxy)).collect()
            }
            _ => Vec::new(),
        };
        let proxies: Vec<Proxy> = (self.addresses().iter().zip(ports))
            .map(|(server, port)| Proxy::rewriting(port, server, rewrites.clone()))
            .collect();
        let addresses: Vec<_> = proxies.iter().map(Proxy::address).collect();
        (self.recipe().url(self, &addresses), proxies)
    }

    /// Each member's `127.0.0.1:port`.
    pub fn addresses(&self) -> Vec<String> {
        self.members.iter().map(|member| member.client.address()).collect()
    }

    /// The folder with a member's data.
    #[doc(hidden)]
    pub fn home(&self, member: usize) -> PathBuf {
        self.members[member].home.clone()
    }

    /// See [`Setup::proxied_follower`].
    #[doc(hidden)]
    pub fn peer_proxies(&self) -> &[Proxy] {
        &self.peer_proxies
    }

    /// See [`Setup::uptime`]. Sentinels keep the true time.
    #[doc(hidden)]
    pub fn clock(&self) -> &Clock {
        self.clock.as_ref().expect("these servers have no clock of their own")
    }

    /// Kills a member. Redis keeps its role and no data; the others keep their data.
    pub fn kill(&self, member: usize) {
        if let Some(process) = self.members[member].process.lock().take() {
            process.end_with(self.recipe().kill_signal(self, member));
            self.recipe().after_kill(self, member);
        }
    }

    /// Starts a member that was killed, without waiting for it.
    pub fn launch(&self, member: usize) {
        let log =
            File::options().append(true).create(true).open(self.home(member).join("log")).unwrap();
        let mut command = self.recipe().command(self, member);
        let is_sentinel =
            self.backend() == Backend::RedisSentinel && member >= self.setup.first_sentinel();
        if let Some(clock) = self.clock.as_ref().filter(|_| !is_sentinel) {
            clock.give_to(&mut command);
        }
        command
            .current_dir(self.home(member))
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        self.members[member].process.lock().get_or_insert_with(|| Process::start(&mut command));
    }

    /// Freezes a member with SIGSTOP.
    pub fn freeze(&self, member: usize) {
        self.members[member]
            .process
            .lock()
            .iter()
            .for_each(|process| process.signal_with_children(Signal::SIGSTOP));
    }

    /// Lets a frozen member go on.
    pub fn thaw(&self, member: usize) {
        self.members[member]
            .process
            .lock()
            .iter()
            .for_each(|process| process.signal_with_children(Signal::SIGCONT));
    }

    /// Blocks until every member serves.
    pub fn wait_until_serving(&self) {
        for member in &self.members {
            self.wait_for(member, "serve", || self.recipe().is_leader(member).is_some());
            // ZooKeeper opens it only after the plain port.
            if self.setup.tls.is_some() && self.backend() == Backend::ZooKeeper {
                self.wait_for(member, "serve TLS", || {
                    TcpStream::connect(member.tls.address()).is_ok()
                });
            }
        }
    }

    /// The first member that says it leads.
    pub fn leader(&self) -> Option<usize> {
        self.members.iter().position(|member| self.recipe().is_leader(member) == Some(true))
    }

    /// How many requests the members have had from clients. A Redis script call counts as one.
    pub fn requests(&self) -> u64 {
        self.members.iter().filter_map(|member| self.recipe().requests(member)).sum()
    }

    /// How often Redis has run these commands, for clients or for scripts. Zero on other servers.
    #[doc(hidden)]
    pub fn redis_calls(&self, commands: &[&str]) -> u64 {
        let members = self.members.iter().filter(|_| self.backend().scheme().starts_with("redis"));
        members.filter_map(|member| redis::calls(member, commands)).sum()
    }

    pub(crate) fn redis_commands(&self) -> u64 {
        let members = self.members.iter().filter(|_| self.backend().scheme().starts_with("redis"));
        members.filter_map(redis::commands).sum()
    }

    /// How many keys or nodes the first member stores.
    pub fn stored(&self) -> u64 {
        self.recipe().stored(&self.members[0]).expect("the server does not answer")
    }

    /// Runs the server's own command-line client against a member: `redis-cli` or `etcdctl` with
    /// these arguments, `psql` or `mariadb` with this one statement, or `curl` as Kubernetes's
    /// administrator.
    pub fn cli(&self, member: usize, arguments: &[&str]) -> String {
        crate::output_of(self.recipe().cli(&self.members[member]).args(arguments))
    }

    fn recipe(&self) -> &'static dyn Recipe {
        self.backend().recipe()
    }

    fn wait_for(&self, member: &Member, what: &str, condition: impl Fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(180);
        while !condition() {
            let exit_code = member.process.lock().as_mut().and_then(Process::exit_code);
            if exit_code.is_some() || Instant::now() > deadline {
                let log = fs::read(member.home.join("log")).unwrap();
                let log = String::from_utf8_lossy(&log);
                panic!(
                    "{:?} did not {what} (exit code {exit_code:?}). Its log:\n{log}",
                    self.backend()
                );
            }
            thread::sleep(Duration::from_millis(25));
        }
    }
}
