use std::time::Duration;

use lock_core::{Result, driver::Engine};

use crate::Config;

/// Connects to the backend that `url` names, and proves that it answers.
///
/// ```text
/// memory://
/// zk://[user:pass@]h1:2181,h2:2181[/chroot]
/// redis://[user:pass@]host:6379[/db]
/// redis+sentinel://[user:pass@]h1:26379,h2:26379/master[/db]
/// redis+cluster://[user:pass@]h1:6379,h2:6379
/// etcd://[user:pass@]h1:2379,h2:2379
/// ```
///
/// Settings follow as in `?ttl=10s&namespace=locks`; [`Options`](crate::Options) lists them. A
/// server that does not answer within the request timeout is
/// [`Unavailable`](crate::ErrorKind::Unavailable).
///
/// # Cancel safety
///
/// If the future is dropped, a session that it had opened expires.
pub async fn connect(url: &str) -> Result<Client> {
    url.parse::<Config>()?.connect().await
}

/// A client of any backend. One serves any number of tasks and names, and reconnects by itself.
///
/// Clones are the same client. It belongs to the Tokio runtime on which it was made, and closes once
/// all its clones and guards have been dropped.
#[derive(Clone, Debug)]
pub struct Client(pub(crate) Engine);

lock_core::wrap_engine!(Client);

impl Client {
    /// The TTL that the server granted, which may differ from the one in the URL.
    pub fn ttl(&self) -> Duration {
        self.0.ttl()
    }

    /// What is unsafe or surprising about the server, in sentences for an operator. They are also
    /// logged, once, on connecting.
    pub fn warnings(&self) -> Vec<String> {
        self.0.warnings()
    }
}
