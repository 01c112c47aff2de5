//! What a test is given: somewhere to lock, and a way to connect.

use std::{
    collections::HashMap,
    env,
    sync::{Arc, LazyLock, Weak},
    time::Duration,
};

use futures_util::future::BoxFuture;
use lock_core::{LockAdmin, Result};
use parking_lot::Mutex;
use tokio::{runtime::Runtime, time::timeout};

use crate::{Backend, Proxy, Servers};

/// A client of the driver under test.
pub type Client = Arc<dyn LockAdmin>;

/// Where a test locks: a URL, and the servers behind it if they are ours.
#[derive(Clone, Debug)]
pub struct Site {
    url: String,
    servers: Option<Arc<Servers>>,
}

impl Site {
    /// Something that already runs.
    pub fn at(url: &str) -> Self {
        Self { url: url.trim().to_owned(), servers: None }
    }

    /// What `LOCK_TEST_ZK_URL`, `LOCK_TEST_REDIS_URL` or `LOCK_TEST_ETCD_URL` names; or else
    /// servers that the tests which run at the same time share.
    pub fn shared(backend: Backend) -> Self {
        static RUNNING: LazyLock<Mutex<HashMap<Backend, Weak<Servers>>>> =
            LazyLock::new(Mutex::default);
        if let Ok(url) = env::var(format!("LOCK_TEST_{}_URL", backend.scheme().to_uppercase())) {
            return Self::at(&url);
        }
        let mut running = RUNNING.lock();
        let servers = running.get(&backend).and_then(Weak::upgrade);
        let servers = servers.unwrap_or_else(|| Arc::new(Servers::start(backend)));
        running.insert(backend, Arc::downgrade(&servers));
        Self { url: servers.url(), servers: Some(servers) }
    }

    /// The URL, with `settings` such as `ttl=2s` added.
    pub fn url(&self, settings: &str) -> String {
        format!("{}{}{settings}", self.url, if self.url.contains('?') { '&' } else { '?' })
    }

    /// A proxy in front of each host, and the site as it is reached through them.
    pub fn proxied(&self) -> (Self, Vec<Proxy>) {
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
        Self { url: servers.url(), servers: Some(Arc::new(servers)) }
    }
}

type Connect = dyn Fn(String) -> BoxFuture<'static, Result<Client>> + Send + Sync;

/// One test's site, namespace and driver.
#[derive(Clone)]
pub struct Kit {
    site: Site,
    namespace: String,
    connect: Arc<Connect>,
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
        let namespace = format!("test-{:08x}", fastrand::u32(..));
        Self { site, namespace, connect: Arc::new(connect), child_test: String::new() }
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
            timeout(Duration::from_secs(300), test(&self)).await.expect("the test hangs");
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

    /// The URL of the test's namespace, with `settings` added.
    pub fn url(&self, settings: &str) -> String {
        self.site.url(&format!("namespace={}&{settings}", self.namespace))
    }

    /// Connects to any URL.
    pub async fn connect(&self, url: String) -> Result<Client> {
        (self.connect)(url).await
    }

    /// A new client in the test's namespace.
    pub async fn client(&self, settings: &str) -> Client {
        self.connect(self.url(settings)).await.unwrap()
    }

    /// The same kit behind a proxy. The site must be one host.
    pub fn proxied(&self) -> (Self, Proxy) {
        let (site, proxies) = self.site.proxied();
        let [proxy] = <[Proxy; 1]>::try_from(proxies).expect("this test needs a URL with one host");
        (Self { site, ..self.clone() }, proxy)
    }
}
