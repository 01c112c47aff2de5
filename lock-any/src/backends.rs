//! The backends that a URL can name: ours, and those that were registered.

use std::sync::{PoisonError, RwLock};

use lock_core::{
    Error, ErrorKind, Options, Result,
    driver::{self, Backend, LockUrl, MemoryBackend, UrlShape},
};

use crate::stand_ins::{STAND_INS, StandIn};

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

static REGISTERED: RwLock<Vec<&'static dyn Backend>> = RwLock::new(Vec::new());

/// Makes a backend's URLs work in [`connect`](crate::connect), [`Config`](crate::Config), the
/// [`blocking`](crate::blocking) API and `lock_cli::main`, for the rest of the process.
///
/// Fails with [`InvalidInput`](ErrorKind::InvalidInput) if one of its schemes is malformed or taken.
/// The schemes of this crate's own backends are taken even where their features are off.
pub fn register(backend: impl Backend) -> Result<()> {
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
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
        if all(&registered).iter().any(|other| has_scheme(*other, scheme)) {
            return invalid(format!("the scheme {scheme}:// is taken by another backend"));
        }
    }
    registered.push(Box::leak(Box::new(backend)));
    Ok(())
}

pub(crate) fn parse(url: &str, options: Options) -> Result<(&'static dyn Backend, LockUrl)> {
    let backends = all(&REGISTERED.read().unwrap_or_else(PoisonError::into_inner));
    driver::parse_url(&backends, url, options)
}

/// The URL without credentials or settings, with the usual spelling of one of our schemes.
pub(crate) fn describe(url: &LockUrl) -> String {
    let Some(ours) = STAND_INS.iter().find(|ours| has_scheme(*ours, url.scheme())) else {
        return url.to_string();
    };
    if ours.shape == UrlShape::File {
        return format!("{}://{}", ours.schemes[0], url.path());
    }
    let hosts: Vec<String> = url.hosts().iter().map(ToString::to_string).collect();
    let mut segments = url.segments().to_vec();
    // A Redis database is a number, and 0 is not shown.
    let database_at = usize::from(url.scheme() == "redis+sentinel");
    if let ("redis", Some(Ok(database))) =
        (ours.feature, segments.get(database_at).map(|s| s.parse::<u32>()))
    {
        segments.truncate(database_at);
        segments.extend((database > 0).then(|| database.to_string()));
    }
    if let Some(database) = url.setting("db").filter(|db| ours.feature == "redis" && *db != "0") {
        segments.push(database.to_owned());
    }
    let path: String = segments.iter().map(|segment| format!("/{segment}")).collect();
    format!("{}://{}{path}", ours.schemes[0], hosts.join(","))
}

fn all(registered: &[&'static dyn Backend]) -> Vec<&'static dyn Backend> {
    let is_off =
        |ours: &&StandIn| !BUILT_IN.iter().any(|backend| has_scheme(*backend, ours.schemes[0]));
    let off = STAND_INS.iter().filter(is_off).map(|ours| ours as &dyn Backend);
    BUILT_IN.iter().copied().chain(off).chain(registered.iter().copied()).collect()
}

fn has_scheme(backend: &dyn Backend, scheme: &str) -> bool {
    backend.schemes().iter().any(|own| own.eq_ignore_ascii_case(scheme))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stand_ins_take_the_urls_that_their_backends_do() {
        for backend in &BUILT_IN[1..] {
            for scheme in backend.schemes() {
                let ours = STAND_INS.iter().find(|ours| has_scheme(*ours, scheme)).unwrap();
                assert_eq!(ours.settings(), backend.settings());
                assert_eq!(ours.url_shape(scheme), backend.url_shape(scheme));
                assert_eq!(ours.default_port(scheme), backend.default_port(scheme));
            }
        }
    }

    #[test]
    fn stand_in_names_its_feature() {
        let (backend, url) =
            driver::parse_url(&[&STAND_INS[0]], "zookeeper://h", Options::new()).unwrap();
        assert_eq!(describe(&url), "zk://h:2181");
        let error = backend.driver(&url).err().unwrap();
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("`zk`"));
    }
}
