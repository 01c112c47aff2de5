//! The traits that a backend implements. `lock_core::driver` exports them.

mod traits;
mod url;

pub use traits::{Driver, Queue, Session};
pub(crate) use url::driver_for;
pub use url::{Backend, parse_url, trim_url};
