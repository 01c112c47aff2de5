use std::{fmt, sync::Arc, time::Duration};

use crate::{Error, Result, driver::name};

const MAX_METADATA_BYTES: usize = 4096;

/// Who may hold a name beside a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Nobody.
    #[default]
    Exclusive,
    /// Anyone who is not exclusive: the read side of a read-write lock.
    Shared,
    /// A semaphore: granted once fewer than `limit` requests are ahead, none of them exclusive.
    Permit {
        /// How many may hold together; at least 1.
        limit: u32,
    },
}

impl Mode {
    /// How many entries ahead block an entry of this mode.
    pub(crate) fn limit(self) -> usize {
        match self {
            Self::Exclusive => 1,
            Self::Shared => usize::MAX,
            Self::Permit { limit } => usize::try_from(limit).unwrap_or(usize::MAX),
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exclusive => f.write_str("exclusive"),
            Self::Shared => f.write_str("shared"),
            Self::Permit { limit } => write!(f, "permit of {limit}"),
        }
    }
}

/// The order of grants. Fair and unfair requests on one name exclude each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fairness {
    /// A request that is already queued on the server is granted before one made later.
    #[default]
    Fair,
    /// A client that has the lock may pass it among its own tasks for a few milliseconds, ahead of
    /// other waiters. Nobody starves.
    Unfair,
}

/// What to lock, and how.
///
/// ```
/// # use std::time::Duration;
/// # use lock_core::{DistributedLock, MemoryLock, Mode, Request};
/// # #[tokio::main] async fn main() -> lock_core::Result<()> {
/// # let locks = MemoryLock::new();
/// let request = Request::new("exports")
///     .with_mode(Mode::Permit { limit: 4 })
///     .with_timeout(Duration::from_secs(30))
///     .with_metadata("monthly report");
/// let guard = locks.acquire(request).await?;
/// # guard.release().await }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(crate) name: Arc<str>,
    pub(crate) mode: Mode,
    pub(crate) timeout: Option<Duration>,
    pub(crate) fairness: Option<Fairness>,
    pub(crate) metadata: Option<Arc<str>>,
    pub(crate) max_hold: Option<Duration>,
}

impl Request {
    /// An exclusive request that waits for ever. A name is any text of 1 to 512 bytes.
    pub fn new(name: impl AsRef<str>) -> Self {
        Self {
            name: name.as_ref().into(),
            mode: Mode::Exclusive,
            timeout: None,
            fairness: None,
            metadata: None,
            max_hold: None,
        }
    }

    /// Sets who may hold the name at the same time.
    pub fn with_mode(mut self, mode: Mode) -> Self {
        self.mode = mode;
        self
    }

    /// Gives up after `timeout`, with [`Busy`](crate::ErrorKind::Busy) or
    /// [`Unavailable`](crate::ErrorKind::Unavailable). The server then has up to 400 ms more to
    /// answer an attempt that is under way, or to confirm the withdrawal.
    ///
    /// Zero means one full attempt without waiting, within the client's request timeout.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Overrides the client's fairness.
    pub fn with_fairness(mut self, fairness: Fairness) -> Self {
        self.fairness = Some(fairness);
        self
    }

    /// Attaches up to 4 KiB of text, which [`inspect`](crate::DistributedLock::inspect) shows.
    pub fn with_metadata(mut self, metadata: impl AsRef<str>) -> Self {
        self.metadata = Some(metadata.as_ref().into());
        self
    }

    /// Ends the guard `max_hold` after the grant and frees the lock, even if the holder hangs.
    pub fn with_max_hold(mut self, max_hold: Duration) -> Self {
        self.max_hold = Some(max_hold);
        self
    }

    /// The name to lock.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The mode asked for.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub(crate) fn validate(&self) -> Result<()> {
        name::validate(&self.name)?;
        let metadata = self.metadata.as_deref().map_or(0, str::len);
        let problem = if self.mode.limit() == 0 {
            "a permit limit of 0 admits nobody; use at least 1".to_owned()
        } else if metadata > MAX_METADATA_BYTES {
            format!("the metadata has {metadata} bytes; at most {MAX_METADATA_BYTES} are allowed")
        } else if self.max_hold == Some(Duration::ZERO) {
            "a max_hold of zero would end the guard as it is granted".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("lock {:?}: {problem}", self.name)))
    }
}
