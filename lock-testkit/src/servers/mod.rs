//! Throw-away servers: free ports on 127.0.0.1, temporary folders, and stopped by process id.

mod etcd;
mod redis;
mod zookeeper;

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{Certificates, Port, Process, Proxy};

/// A kind of server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Debian's `zookeeper`, or the class path in `LOCK_TEST_ZK_CLASSPATH`.
    ZooKeeper,
    /// `redis-server`, or the program in `LOCK_TEST_REDIS_SERVER`.
    Redis,
    /// Three masters, of the same program.
    RedisCluster,
    /// A master, a replica and three Sentinels, in that order. The master is called `main`.
    RedisSentinel,
    /// `etcd`.
    Etcd,
}

impl Backend {
    /// The scheme of its URLs.
    pub fn scheme(self) -> &'static str {
        match self {
            Self::ZooKeeper => "zk",
            Self::Redis => "redis",
            Self::RedisCluster => "redis+cluster",
            Self::RedisSentinel => "redis+sentinel",
            Self::Etcd => "etcd",
        }
    }

    fn recipe(self) -> &'static dyn Recipe {
        match self {
            Self::ZooKeeper => &zookeeper::ZooKeeper,
            Self::Redis | Self::RedisCluster | Self::RedisSentinel => &redis::Redis,
            Self::Etcd => &etcd::Etcd,
        }
    }
}

/// How to run one kind of server, and to ask it things without a lock client.
trait Recipe {
    fn command(&self, servers: &Servers, member: usize) -> Command;
    /// Joins the members up, once all have started.
    fn form(&self, _servers: &Servers) {}
    /// `None` while it does not serve.
    fn is_leader(&self, member: &Member) -> Option<bool>;
    fn requests(&self, member: &Member) -> Option<u64>;
    fn stored(&self, member: &Member) -> Option<u64>;
}

/// What to start.
#[derive(Clone, Debug)]
#[must_use]
pub struct Setup {
    backend: Backend,
    members: usize,
    config: Vec<String>,
    tls: Option<(Arc<Certificates>, bool)>,
    stock: bool,
    proxied_follower: bool,
}

impl Setup {
    /// The fewest members that the backend needs, with short timers.
    pub fn new(backend: Backend) -> Self {
        let members = match backend {
            Backend::RedisCluster => 3,
            Backend::RedisSentinel => 5,
            _ => 1,
        };
        Self {
            backend,
            members,
            config: Vec::new(),
            tls: None,
            stock: false,
            proxied_follower: false,
        }
    }

    /// How many members a ZooKeeper or etcd cluster has.
    pub fn members(mut self, members: usize) -> Self {
        self.members = members;
        self
    }

    /// Adds a line to the configuration file; for etcd, a flag.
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
        self.stock = true;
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
            let [client, tls, peer, election] = [(); 4].map(|()| Port::reserve());
            Member { process: Mutex::new(None), home, client, tls, peer, election }
        };
        let members: Vec<Member> = (0..self.members).map(member).collect();
        let proxied = members.iter().filter(|_| self.proxied_follower);
        let peer_proxies = proxied.map(|member| Proxy::to(&member.peer.address())).collect();
        let servers = Servers { setup: self, members, peer_proxies, _folder: folder };
        (0..servers.members.len()).for_each(|member| servers.launch(member));
        servers.wait_until_serving();
        servers.recipe().form(&servers);
        servers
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
        let mut stream = TcpStream::connect(self.client.address()).ok()?;
        stream.set_read_timeout(Some(Duration::from_secs(2))).ok()?;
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
    _folder: TempDir,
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

    /// The lock URL, without settings.
    pub fn url(&self) -> String {
        self.url_of(self.addresses())
    }

    /// As [`Self::url`], for the TLS ports.
    #[doc(hidden)]
    pub fn tls_url(&self) -> String {
        self.url_of(self.members.iter().map(|member| member.tls.address()).collect())
    }

    fn url_of(&self, addresses: Vec<String>) -> String {
        match self.backend() {
            Backend::RedisSentinel => format!("redis+sentinel://{}/main", addresses[2..].join(",")),
            backend => format!("{}://{}", backend.scheme(), addresses.join(",")),
        }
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

    /// Kills a member. Redis keeps nothing; the others keep their data.
    pub fn kill(&self, member: usize) {
        self.members[member].process.lock().take();
    }

    /// Starts a member that was killed, without waiting for it.
    pub fn launch(&self, member: usize) {
        let log =
            File::options().append(true).create(true).open(self.home(member).join("log")).unwrap();
        let mut command = self.recipe().command(self, member);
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
            .for_each(|process| process.signal(Signal::SIGSTOP));
    }

    /// Lets a frozen member go on.
    pub fn thaw(&self, member: usize) {
        self.members[member]
            .process
            .lock()
            .iter()
            .for_each(|process| process.signal(Signal::SIGCONT));
    }

    /// Blocks until every member serves.
    pub fn wait_until_serving(&self) {
        for member in &self.members {
            self.wait_for(member, "serve", || self.recipe().is_leader(member).is_some());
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

    /// How many keys or nodes the first member stores.
    pub fn stored(&self) -> u64 {
        self.recipe().stored(&self.members[0]).expect("the server does not answer")
    }

    /// Runs the server's own command-line client (`redis-cli`, `etcdctl`) against a member.
    pub fn cli(&self, member: usize, arguments: &[&str]) -> String {
        let member = &self.members[member];
        let mut command =
            if self.backend() == Backend::Etcd { etcd::cli(member) } else { redis::cli(member) };
        crate::output_of(command.args(arguments))
    }

    fn recipe(&self) -> &'static dyn Recipe {
        self.backend().recipe()
    }

    fn wait_for(&self, member: &Member, what: &str, condition: impl Fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(90);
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
