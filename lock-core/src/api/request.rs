use std::{fmt, sync::Arc, time::Duration};

use crate::api::{Error, Result, name};

/// How long after its timeout a request waits for the server to say that the lock is taken.
pub(crate) const GRACE: Duration = Duration::from_millis(400);
const MAX_METADATA_BYTES: usize = 4096;
pub(crate) const MAX_KEEP: Duration = Duration::from_secs(366 * 24 * 60 * 60);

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
    /// How many requests ahead block a request of this mode.
    pub fn limit(self) -> usize {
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
    pub(crate) label: Option<Arc<str>>,
    pub(crate) max_hold: Option<Duration>,
    pub(crate) keep_for: Option<Duration>,
    /// Leave a keep on the server whose reply was lost with the session. Others may have acted on it.
    pub(crate) leaves_unconfirmed_keep: bool,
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
            label: None,
            max_hold: None,
            keep_for: None,
            leaves_unconfirmed_keep: false,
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

    /// Sets the `label` of this request's metrics, such as `"order"` for all names like `order/17`. It
    /// never reaches the server.
    pub fn with_label(mut self, label: impl AsRef<str>) -> Self {
        self.label = Some(label.as_ref().into());
        self
    }

    /// Ends the guard `max_hold` after the grant and frees the lock, even if the holder hangs.
    /// If that time is over before the guard can be returned, the request fails with
    /// [`Lost`](crate::ErrorKind::Lost).
    pub fn with_max_hold(mut self, max_hold: Duration) -> Self {
        self.max_hold = Some(max_hold);
        self
    }

    /// Keeps the name taken until `keep_for` after the grant, at most 366 days, even if the guard is
    /// released, the client closed or the process killed. A holder that is still at work by then
    /// keeps the lock as usual.
    ///
    /// [`LockAdmin::extend`](crate::LockAdmin::extend) and
    /// [`force_release`](crate::LockAdmin::force_release) work on such a hold by its token.
    pub fn with_keep_for(mut self, keep_for: Duration) -> Self {
        self.keep_for = Some(keep_for);
        self
    }

    /// Replaces the name, for a wrapper that renames requests.
    pub fn with_name(mut self, name: impl AsRef<str>) -> Self {
        self.name = name.as_ref().into();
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

    /// How long the request may wait; `None` is for ever.
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// The fairness asked for; `None` leaves it to the client.
    pub fn fairness(&self) -> Option<Fairness> {
        self.fairness
    }

    /// The text that [`inspect`](crate::DistributedLock::inspect) is to show.
    pub fn metadata(&self) -> Option<&str> {
        self.metadata.as_deref()
    }

    /// The label for metrics.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// How long the guard may last.
    pub fn max_hold(&self) -> Option<Duration> {
        self.max_hold
    }

    /// How long the name stays taken after the grant, whatever becomes of the holder.
    pub fn keep_for(&self) -> Option<Duration> {
        self.keep_for
    }

    pub(crate) fn validate(&self) -> Result<()> {
        name::validate(&self.name)?;
        if let Some(keep_for) = self.keep_for {
            validate_keep(&self.name, keep_for)?;
        }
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

impl<T: AsRef<str> + ?Sized> From<&T> for Request {
    fn from(name: &T) -> Self {
        Self::new(name)
    }
}

impl From<String> for Request {
    fn from(name: String) -> Self {
        Self::new(name)
    }
}

pub(crate) fn validate_keep(name: &str, keep_for: Duration) -> Result<()> {
    if keep_for.is_zero() || keep_for > MAX_KEEP {
        return Err(Error::invalid(format!(
            "lock {name:?}: a keep_for of {keep_for:?} is out of range; it must be above zero, and \
             at most 366 days"
        )));
    }
    Ok(())
}
