//! Helpers that this project's drivers share. They are no part of the public API, and may change
//! in any release.

mod batch;
mod crew;
pub mod label;
mod redial;
#[cfg(feature = "tls")]
pub mod tls;

use std::{collections::HashMap, error, hash::Hash, sync::Arc};

pub use batch::Batcher;
pub use crew::Crew;
pub(super) use crew::current_runtime;
pub use redial::{Hosts, Link, Redial, Timeouts};

pub use super::url::{Credentials, Host, Scheme, Target, Tls};
use super::{Driver, Engine};
use crate::{Error, ErrorKind, Result};

/// Gives a driver's public type its traits and its constructors.
#[doc(hidden)]
#[macro_export]
macro_rules! connect_by_url {
    ($lock:ident, $driver:expr, $schemes:expr) => {
        $crate::wrap_engine!($lock);

        impl $lock {
            /// Connects, and proves that the server answers. Fails with `Unavailable` within the
            /// request timeout if it does not. The client belongs to the current Tokio runtime.
            ///
            /// # Cancel safety
            ///
            /// If the future is dropped, a session that it had opened expires.
            pub async fn connect(url: &str) -> $crate::Result<Self> {
                Self::connect_with(url, $crate::Options::new()).await
            }

            /// As [`connect`](Self::connect), with `options` overriding the URL's settings.
            ///
            /// # Cancel safety
            ///
            /// If the future is dropped, a session that it had opened expires.
            pub async fn connect_with(url: &str, options: $crate::Options) -> $crate::Result<Self> {
                let target = $crate::driver::support::Target::parse(url, options)?;
                let target = target.require(&$schemes)?;
                #[cfg(not(feature = "tls"))]
                target.refuse_tls()?;
                $crate::driver::support::connect(target, $driver).await.map(Self)
            }
        }

        #[doc(hidden)]
        impl From<$lock> for $crate::driver::Engine {
            fn from(lock: $lock) -> Self {
                lock.0
            }
        }
    };
}

/// What all of a client's sessions share.
pub struct Route {
    pub target: Target,
    pub hosts: Hosts,
    /// The engine's own, on which a driver runs its connections and batches.
    pub crew: Crew,
}

pub async fn connect<D: Driver>(
    target: Target,
    driver: impl FnOnce(Arc<Route>) -> D,
) -> Result<Engine> {
    let (server, settings) = (target.to_string(), target.settings.clone());
    let (hosts, crew) = (Hosts::new(target.hosts.clone()), Crew::start()?);
    let driver = driver(Arc::new(Route { target, hosts, crew: crew.clone() }));
    Engine::lazy(driver, server, settings).open(crew).await
}

/// Gives back the memory of a map that was once much larger.
pub fn shrink<K: Eq + Hash, V>(map: &mut HashMap<K, V>) {
    if map.capacity() > 128.max(map.len() * 8) {
        map.shrink_to(map.len() * 2);
    }
}

/// Wraps a client crate's error. Those often keep the real cause at the end of their chain.
pub fn wrap(kind: ErrorKind, source: impl error::Error + Send + Sync + 'static) -> Error {
    let mut message = source.to_string();
    let root = std::iter::successors(source.source(), |cause| cause.source()).last();
    if let Some(root) = root.map(ToString::to_string).filter(|root| !message.contains(root)) {
        message = format!("{message}: {root}");
    }
    Error::new(kind, message).with_source(source)
}

#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
