//! The backends that a URL can name: ours, and those that were registered.

use std::sync::{PoisonError, RwLock};

use lock_core::{
    Error, ErrorKind, Options, Result,
    driver::{self, Backend, LockUrl, MemoryBackend},
};

const BUILT_IN: &[&dyn Backend] = &[
    &MemoryBackend,
    #[cfg(feature = "zk")]
    &lock_zk::ZkBackend,
    #[cfg(feature = "redis")]
    &lock_redis::RedisBackend,
    #[cfg(feature = "etcd")]
    &lock_etcd::EtcdBackend,
    #[cfg(feature = "postgres")]
    &lock_sql::PostgresBackend,
    #[cfg(feature = "mysql")]
    &lock_sql::MySqlBackend,
    #[cfg(feature = "sqlite")]
    &lock_sql::SqliteBackend,
    #[cfg(feature = "k8s")]
    &lock_k8s::K8sBackend,
];

/// Each feature, and the schemes that it adds.
const FEATURES: &[(&str, &[&str])] = &[
    ("zk", &["zk", "zookeeper"]),
    ("redis", &["redis", "rediss", "valkey", "valkeys"]),
    ("redis", &["redis+sentinel", "redis+cluster", "redis+unix", "valkey+unix"]),
    ("etcd", &["etcd"]),
    ("postgres", &["postgres", "postgresql"]),
    ("mysql", &["mysql", "mariadb"]),
    ("sqlite", &["sqlite"]),
    ("k8s-standalone", &["k8s", "kubernetes"]),
];

static REGISTERED: RwLock<Vec<&'static dyn Backend>> = RwLock::new(Vec::new());

/// Makes a backend's URLs work in [`connect`](crate::connect), [`Config`](crate::Config), the
/// [`blocking`](crate::blocking) API and `lock_cli::main`, for the rest of the process.
///
/// Fails with [`InvalidInput`](ErrorKind::InvalidInput) if one of its schemes is malformed or taken.
/// The schemes of this crate's own backends are taken even where their features are off.
pub fn register(backend: impl Backend) -> Result<()> {
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    let invalid = |message| Err(Error::invalid(message));
    if backend.schemes().is_empty() {
        return invalid("a backend needs at least one scheme".to_owned());
    }
    for scheme in backend.schemes() {
        if scheme.is_empty()
            || !scheme.bytes().all(|b| b.is_ascii_alphanumeric() || b"+-.".contains(&b))
        {
            return invalid(format!(
                "{scheme:?} is no scheme; use ASCII letters, digits and `+-.`"
            ));
        }
        if feature_of(scheme).is_some() || backend_of(&all(&registered), scheme).is_some() {
            return invalid(format!("the scheme {scheme}:// is taken by another backend"));
        }
    }
    registered.push(Box::leak(Box::new(backend)));
    Ok(())
}

pub(crate) fn parse(url: &str, options: Options) -> Result<(&'static dyn Backend, LockUrl)> {
    let backends = all(&REGISTERED.read().unwrap_or_else(PoisonError::into_inner));
    parse_among(&backends, url, options)
}

fn parse_among(
    backends: &[&'static dyn Backend],
    url: &str,
    options: Options,
) -> Result<(&'static dyn Backend, LockUrl)> {
    let trimmed = driver::trim_url(url);
    let scheme = trimmed.split_once("://").or(trimmed.split_once(':')).unwrap_or_default().0;
    match (backend_of(backends, scheme), feature_of(scheme)) {
        (None, Some(feature)) => {
            let message = format!(
                "this build has no driver for {scheme}://; enable the `{feature}` feature of lock-any"
            );
            Err(Error::new(ErrorKind::Unsupported, message))
        }
        (Some(backend), _) if !backend.settings().contains(&"replicas") => {
            driver::parse_url(backends, &without_zero_replicas(trimmed), options)
        }
        _ => driver::parse_url(backends, url, options),
    }
}

/// `replicas=0` asks for nothing, so it is accepted on every scheme.
fn without_zero_replicas(url: &str) -> String {
    let Some((location, query)) = url.split_once('?') else { return url.to_owned() };
    let is_zero_replicas = |setting: &str| {
        let (key, value) = setting.split_once('=').unwrap_or_default();
        key.trim().eq_ignore_ascii_case("replicas") && value.trim() == "0"
    };
    let settings: Vec<&str> = query.split('&').filter(|s| !is_zero_replicas(s)).collect();
    format!("{location}?{}", settings.join("&"))
}

fn all(registered: &[&'static dyn Backend]) -> Vec<&'static dyn Backend> {
    [BUILT_IN, registered].concat()
}

fn backend_of(backends: &[&'static dyn Backend], scheme: &str) -> Option<&'static dyn Backend> {
    let takes = |backend: &&dyn Backend| {
        contains(backend.schemes(), scheme) || backend.has_alias(&scheme.to_ascii_lowercase())
    };
    backends.iter().copied().find(takes)
}

fn feature_of(scheme: &str) -> Option<&'static str> {
    FEATURES.iter().find(|(_, schemes)| contains(schemes, scheme)).map(|(feature, _)| *feature)
}

fn contains(schemes: &[&str], scheme: &str) -> bool {
    schemes.iter().any(|own| own.eq_ignore_ascii_case(scheme))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_scheme_of_ours_has_its_feature() {
        for scheme in BUILT_IN.iter().flat_map(|backend| backend.schemes()) {
            assert_eq!(feature_of(scheme).is_none(), *scheme == "memory", "{scheme}");
        }
    }

    #[test]
    fn scheme_without_its_driver_names_the_feature() {
        for (url, feature) in [
            (" 'ZooKeeper://h'", "`zk`"),
            ("redis+unix:///run/redis.sock", "`redis`"),
            ("sqlite:locks.db", "`sqlite`"),
        ] {
            let error = parse_among(&[&MemoryBackend], url, Options::new()).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(error.to_string().contains(feature), "{error}");
        }
    }
}
