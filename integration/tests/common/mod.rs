//! How the tests on real servers get a client.

use std::time::Duration;

use lock_any::{Client, DistributedLockExt, ErrorKind, Result};
use lock_testkit::{Kit, Setup, Site, eventually, support::with_defaults};

/// As `lock_any::connect`, with the testkit's TTL and request timeout unless the URL has its own.
pub(crate) async fn connect(url: &str) -> Result<Client> {
    lock_any::connect(&with_defaults(url)).await
}

/// What the suite macros connect with.
pub(crate) struct Any;

impl Any {
    pub(crate) async fn connect(url: &str) -> Result<Client> {
        connect(url).await
    }
}

pub(crate) fn kit_at(site: Site) -> Kit {
    Kit::new(site, |url| async move { connect(&url).await })
}

/// A kit with servers of its own, which the test may configure, count and kill.
pub(crate) fn kit(setup: Setup) -> Kit {
    kit_at(setup.start().into())
}

/// The server refuses to grant `name`, and a request that times out says why, with these `words`.
pub(crate) async fn assert_refusal_is_explained(client: &Client, name: &str, words: &str) {
    let explain = async {
        let has_met_it = || client.last_failure().is_some_and(|e| e.to_string().contains(words));
        eventually("the client meets the refusal", async || has_met_it()).await;
        client.lock_timeout(name, Duration::from_millis(100)).await.unwrap_err()
    };
    tokio::select! {
        outcome = client.lock(name) => panic!("the request has ended: {outcome:?}"),
        error = explain => {
            assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
