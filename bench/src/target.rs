//! A lock URL, and the kind of server that it names.

use lock_core::{
    Options, Result,
    driver::{Backend, LockUrl, MemoryBackend, parse_url},
};

const BACKENDS: [&dyn Backend; 8] = [
    &MemoryBackend,
    &lock_zk::ZkBackend,
    &lock_redis::RedisBackend,
    &lock_etcd::EtcdBackend,
    &lock_sql::PostgresBackend,
    &lock_sql::MySqlBackend,
    &lock_sql::SqliteBackend,
    &lock_k8s::K8sBackend,
];

/// A kind of server that has peers to compare with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    ZooKeeper,
    Redis,
    Etcd,
    Postgres,
    MySql,
    Sqlite,
    Kubernetes,
    Other,
}

impl Scheme {
    pub(crate) fn is_store(self) -> bool {
        matches!(self, Self::Postgres | Self::MySql | Self::Sqlite | Self::Kubernetes)
    }
}

pub(crate) struct Target {
    pub(crate) scheme: Scheme,
    pub(crate) backend: &'static dyn Backend,
    pub(crate) url: LockUrl,
}

impl Target {
    pub(crate) fn parse(url: &str, options: Options) -> Result<Self> {
        let (backend, url) = parse_url(&BACKENDS, url, options)?;
        let scheme = match url.scheme() {
            "zk" | "zookeeper" => Scheme::ZooKeeper,
            "redis" | "valkey" => Scheme::Redis,
            "etcd" => Scheme::Etcd,
            "postgres" | "postgresql" => Scheme::Postgres,
            "mysql" | "mariadb" => Scheme::MySql,
            "sqlite" => Scheme::Sqlite,
            "k8s" | "kubernetes" => Scheme::Kubernetes,
            _ => Scheme::Other,
        };
        Ok(Self { scheme, backend, url })
    }

    pub(crate) fn namespace(&self) -> &str {
        &self.url.settings().namespace
    }

    /// The peers are only set up for plain servers: no credentials, TLS, chroot or database.
    /// On a store they would make a table or objects, which they do only on the benchmark's own.
    pub(crate) fn takes_peers(&self) -> bool {
        let url = &self.url;
        self.scheme != Scheme::Other
            && !self.scheme.is_store()
            && url.credentials().is_none()
            && url.tls().is_none()
            && url.segments().is_empty()
    }
}
