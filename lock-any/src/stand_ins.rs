//! Stand-ins for our backends where their features are off. Their URLs still parse, and connecting
//! names the feature.

use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Backend, Driver, LockUrl,
        UrlShape::{self, Database, Endpoints, File, Hosts},
    },
};

pub(crate) const STAND_INS: &[StandIn] = &[
    stand_in("zk", &["zk", "zookeeper"], Hosts, Some(2181), &[]),
    stand_in("redis", &["redis", "rediss", "valkey", "valkeys"], Hosts, Some(6379), REDIS),
    stand_in("redis", &["redis+sentinel"], Hosts, Some(26379), REDIS),
    stand_in("redis", &["redis+cluster"], Hosts, Some(6379), REDIS),
    stand_in("redis", &["redis+unix", "valkey+unix"], File, Some(6379), REDIS),
    stand_in("etcd", &["etcd"], Endpoints, Some(2379), &["prefix"]),
    stand_in("postgres", &["postgres", "postgresql"], Database, Some(5432), POSTGRES),
    stand_in("mysql", &["mysql", "mariadb"], Database, Some(3306), MYSQL),
    stand_in("sqlite", &["sqlite"], File, None, &["table", "mode", "cache"]),
    stand_in("k8s", &["k8s", "kubernetes"], Hosts, None, &["context", "kubeconfig"]),
];
const REDIS: &[&str] = &[
    "replicas",
    "recovery_wait",
    "sentinel_user",
    "sentinel_password",
    "prefix",
    "db",
    "protocol",
];
const POSTGRES: &[&str] = &[
    "table",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "options",
    "application_name",
    "channel_binding",
    "sslmode",
    "ssl-mode",
    "sslrootcert",
    "ssl-root-cert",
    "ssl-ca",
    "sslcert",
    "ssl-cert",
    "sslkey",
    "ssl-key",
    "connect_timeout",
    "target_session_attrs",
    "load_balance_hosts",
    "client_encoding",
    "fallback_application_name",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
    "sslsni",
    "sslnegotiation",
    "statement-cache-capacity",
    "pgbouncer",
];
const MYSQL: &[&str] = &[
    "table",
    "socket",
    "sslmode",
    "ssl-mode",
    "ssl-ca",
    "sslca",
    "ssl-cert",
    "sslcert",
    "ssl-key",
    "sslkey",
    "charset",
    "collation",
    "timezone",
    "time-zone",
    "connect-timeout",
    "statement-cache-capacity",
];

pub(crate) struct StandIn {
    pub(crate) feature: &'static str,
    /// The usual spelling is first.
    pub(crate) schemes: &'static [&'static str],
    pub(crate) shape: UrlShape,
    port: Option<u16>,
    settings: &'static [&'static str],
}

const fn stand_in(
    feature: &'static str,
    schemes: &'static [&'static str],
    shape: UrlShape,
    port: Option<u16>,
    settings: &'static [&'static str],
) -> StandIn {
    StandIn { feature, schemes, shape, port, settings }
}

impl Backend for StandIn {
    fn schemes(&self) -> &[&str] {
        self.schemes
    }

    fn settings(&self) -> &[&str] {
        self.settings
    }

    fn url_shape(&self, _scheme: &str) -> UrlShape {
        self.shape
    }

    fn default_port(&self, _scheme: &str) -> Option<u16> {
        self.port
    }

    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>> {
        let (scheme, feature) = (url.scheme(), self.feature);
        let message = format!(
            "this build has no driver for {scheme}://; enable the `{feature}` feature of lock-any"
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}
