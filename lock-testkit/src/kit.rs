//! What a test is given: somewhere to lock, and a way to connect.

use std::{
    env,
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use lock_core::{ErrorKind, LockAdmin, Result};
use tokio::{
    runtime::Runtime,
    time::{sleep, timeout},
};

use crate::{
    Backend, Proxy, Servers,
    wait::{DEADLINE, DEFAULT_DEADLINE},
};

/// What a test's clients get unless it says otherwise. No test waits for these to run out, so none
/// depends on how fast the machine is. A stock ZooKeeper grants the TTL.
const DEFAULTS: [&str; 2] = ["ttl=30s", "request_timeout=2m"];
pub(crate) const TTL: Duration = Duration::from_secs(30);

/// For a client whose expiry a test waits for. It is the shortest that a stock etcd grants. Such a
/// client may lose its locks at any moment, so a test must never count on its holding on.
pub(crate) const SHORT: &str = "ttl=2s";
pub(crate) const SHORT_TTL: Duration = Duration::from_secs(2);

/// A client of the driver under test.
pub type Client = Arc<dyn LockAdmin>;

/// One throw-away server of a backend that [`Servers`] does not know. It serves when it is handed
/// to the testkit, and stops when it is dropped.
pub trait Server: Debug + Send + Sync + 'static {
    /// The lock URL, with one `host:port`, such as `my://127.0.0.1:4000`. The tests add settings,
    /// and put a [`Proxy`]'s address in place of the host.
    fn url(&self) -> String;

    /// Ends the server as a crash would, and returns once it is gone.
    fn kill(&self);

    /// Starts it again at the same address, with or without its data. It need not serve yet when
    /// this returns.
    fn launch(&self);

    /// Whether the driver is the one for a [`Store`](lock_core::store::Store). Its waiters may poll
    /// five times a second, over a few connections.
    fn is_store(&self) -> bool {
        false
    }
}

/// Where a test locks: a URL, and the servers behind it if they are ours.
#[derive(Clone, Debug)]
pub struct Site {
    url: String,
    servers: Option<Arc<Servers>>,
    outside: Option<Arc<dyn Server>>,
}

impl Site {
    /// Something that already runs.
    pub fn at(url: &str) -> Self {
        Self { url: url.trim().to_owned(), servers: None, outside: None }
    }

    /// A server of an outside backend, which runs for as long as the site is kept.
    pub fn on(server: impl Server) -> Self {
        Self { url: server.url(), servers: None, outside: Some(Arc::new(server)) }
    }

    /// What `LOCK_TEST_<SCHEME>_URL` names, such as `LOCK_TEST_ZK_URL`; or else
    /// servers that all tests of the process share. A test must not kill or configure those.
    pub fn shared(backend: Backend) -> Self {
        if let Ok(url) = env::var(format!("LOCK_TEST_{}_URL", backend.scheme().to_uppercase())) {
            return Self::at(&url);
        }
        Self::shared_servers(backend)
    }

    /// As [`Self::shared`], for a test that looks at the servers, and so cannot use anyone else's.
    #[doc(hidden)]
    pub fn shared_servers(backend: Backend) -> Self {
        let servers = Servers::shared(backend);
        Self { url: servers.url(), servers: Some(servers), outside: None }
    }

    /// The URL, with `settings` such as `ttl=2s` added.
    pub fn url(&self, settings: &str) -> String {
        with_settings(&self.url, settings)
    }

    /// A proxy in front of each host, and the site as it is reached through them.
    pub fn proxied(&self) -> (Self, Vec<Proxy>) {
        if let Some(servers) = self.servers.as_ref().filter(|servers| servers.backend().is_store())
        {
            let (url, proxies) = servers.proxied();
            return (Self { url, ..self.clone() }, proxies);
        }
        let (_, rest) = self.url.split_once("://").expect("the URL has no scheme");
        let authority = &rest[..rest.find(['/', '?']).unwrap_or(rest.len())];
        let hosts = authority.rsplit('@').next().unwrap_or_default();
        let proxies: Vec<Proxy> = hosts.split(',').map(Proxy::to).collect();
        let addresses: Vec<String> = proxies.iter().map(Proxy::address).collect();
        (Self { url: self.url.replacen(hosts, &addresses.join(","), 1), ..self.clone() }, proxies)
    }

    /// The servers. They must be ours.
    pub fn servers(&self) -> &Servers {
        self.servers.as_deref().expect("this test needs servers of its own")
    }
}

impl From<Servers> for Site {
    fn from(servers: Servers) -> Self {
        Self { url: servers.url(), servers: Some(Arc::new(servers)), outside: None }
    }
}

fn with_settings(url: &str, settings: &str) -> String {
    format!("{url}{}{settings}", if url.contains('?') { '&' } else { '?' })
}

/// Adds the tests' TTL and request timeout to a URL that does not set them.
pub fn with_defaults(url: &str) -> String {
    let key_of = |setting: &str| setting.split('=').next().map(str::to_owned);
    let is_set = |default: &str| url.split(['?', '&']).any(|own| key_of(own) == key_of(default));
    let missing = DEFAULTS.into_iter().filter(|default| !is_set(default));
    missing.fold(url.to_owned(), |url, default| with_settings(&url, default))
}

/// Connects. A session with the short TTL may run out while it is being opened, so for such a client
/// this waits until one has not.
pub(crate) async fn connected<L, F>(url: &str, connect: impl Fn(String) -> F) -> L
where
    F: Future<Output = Result<L>>,
{
    let may_run_out = url.split(['?', '&']).any(|setting| setting == SHORT);
    let start = Instant::now();
    loop {
        match connect(url.to_owned()).await {
            Ok(client) => return client,
            Err(error) => {
                let has_run_out = matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Lost);
                assert!(
                    may_run_out && has_run_out && start.elapsed() < DEFAULT_DEADLINE,
                    "{error}"
                );
            }
        }
        sleep(SHORT_TTL / 20).await;
    }
}

fn new_namespace() -> String {
    format!("test-{:08x}", fastrand::u32(..))
}

type Connect = dyn Fn(String) -> BoxFuture<'static, Result<Client>> + Send + Sync;

/// One test's site, namespace and driver.
#[derive(Clone)]
pub struct Kit {
    site: Site,
    namespace: String,
    connect: Arc<Connect>,
    deadline: Duration,
    pub(crate) child_test: String,
}

impl Kit {
    /// A kit with a namespace that no other test has.
    pub fn new<L, F>(site: Site, connect: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        L: LockAdmin,
        F: Future<Output = Result<L>> + Send + 'static,
    {
        let connect = move |url| -> BoxFuture<'static, Result<Client>> {
            let connecting = connect(url);
            Box::pin(async { Ok(Arc::new(connecting.await?) as Client) })
        };
        let namespace = new_namespace();
        let (connect, deadline) = (Arc::new(connect), DEFAULT_DEADLINE);
        Self { site, namespace, connect, deadline, child_test: String::new() }
    }

    /// How long the test waits for something to happen before it fails, in place of two
    /// minutes. Tasks that it spawns keep the two minutes.
    #[must_use]
    pub fn with_deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    #[doc(hidden)]
    #[must_use]
    pub fn with_child_in(mut self, module: &str) -> Self {
        self.child_test =
            module.split("::").skip(1).chain(["child"]).collect::<Vec<_>>().join("::");
        self
    }

    /// Runs `test` on a runtime of its own. The test's own thread may block; its tasks go on.
    pub fn run(self, test: impl AsyncFnOnce(&Self)) {
        Runtime::new().unwrap().block_on(async {
            let test = DEADLINE.scope(self.deadline, test(&self));
            timeout(Duration::from_secs(600), test).await.expect("the test hangs");
        });
    }

    /// The test's namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The servers. They must be ours.
    pub fn servers(&self) -> &Servers {
        self.site.servers()
    }

    /// The URL of the test's namespace, with `settings` added. Unless they say otherwise, it has a
    /// TTL of 30 s and a request timeout of two minutes.
    pub fn url(&self, settings: &str) -> String {
        with_defaults(&self.site.url(&format!("namespace={}&{settings}", self.namespace)))
    }

    /// Connects to any URL, with the same defaults as [`Self::url`].
    pub async fn connect(&self, url: String) -> Result<Client> {
        (self.connect)(with_defaults(&url)).await
    }

    /// A new client in the test's namespace.
    pub async fn client(&self, settings: &str) -> Client {
        connected(&self.url(settings), &*self.connect).await
    }

    /// The same kit in a namespace of its own, for a part of the test that runs beside others.
    pub(crate) fn in_new_namespace(&self) -> Self {
        Self { namespace: new_namespace(), ..self.clone() }
    }

    /// The same kit behind a proxy. The site must be one host.
    pub fn proxied(&self) -> (Self, Proxy) {
        let (site, proxies) = self.site.proxied();
        let [proxy] = <[Proxy; 1]>::try_from(proxies).expect("this test needs a URL with one host");
        (Self { site, ..self.clone() }, proxy)
    }

    /// The same kit with a proxy in front of every server, also those that the URL does not name.
    pub(crate) fn behind_proxies(&self) -> (Self, Vec<Proxy>) {
        let (site, proxies) = match &self.site.servers {
            Some(servers) => {
                let (url, proxies) = servers.proxied();
                (Site { url, ..self.site.clone() }, proxies)
            }
            None => self.site.proxied(),
        };
        (Self { site, ..self.clone() }, proxies)
    }

    /// Kills the site's only server.
    pub(crate) fn kill_server(&self) {
        match &self.site.outside {
            Some(server) => server.kill(),
            None => self.servers().kill(0),
        }
    }

    /// Starts the server that was killed.
    pub(crate) fn launch_server(&self) {
        match &self.site.outside {
            Some(server) => server.launch(),
            None => self.servers().launch(0),
        }
    }

    /// See [`Server::is_store`].
    pub(crate) fn is_store(&self) -> bool {
        let is_ours = ["postgres", "mysql", "mariadb", "sqlite", "k8s"]
            .iter()
            .any(|s| self.site.url.starts_with(s));
        is_ours || self.site.outside.as_ref().is_some_and(|server| server.is_store())
    }

    /// How many commands Redis has run, those of scripts included. Zero on any other server.
    pub(crate) fn redis_commands(&self) -> u64 {
        self.site.servers.as_deref().map_or(0, Servers::redis_commands)
    }
}
