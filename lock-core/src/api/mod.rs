//! What a library sees: the traits, and the values that they take and return.

mod acquire_all;
pub(crate) mod duration;
mod error;
mod guard;
mod health;
mod lease;
mod lock;
mod loss;
pub(crate) mod name;
mod request;
mod status;
mod token;

pub(crate) use acquire_all::acquire_in_order;
pub use duration::parse_duration;
pub(crate) use error::Persistence;
pub use error::{Error, ErrorKind, Result};
pub use guard::{Guard, Release, Revoker};
pub use health::Health;
pub(crate) use lease::{FOREVER, Lease};
pub(crate) use lock::watch_name;
pub use lock::{DistributedLock, DistributedLockExt, LockAdmin};
pub use loss::Loss;
pub use request::{Fairness, Mode, Request};
pub(crate) use request::{GRACE, MAX_KEEP, validate_keep};
pub use status::{Holder, Status, Waiter};
pub use token::Token;
