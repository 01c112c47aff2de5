//! Lock URLs and their settings. Nothing here knows a scheme.
//!
//! The `url` crate is not used: it refuses `h1:2181,h2:2181`, a login without a host and `jdbc:` schemes,
//! and it would take what follows a `#` in a password for a fragment.

mod host;
mod lock_url;
mod options;
mod password;
mod query;
#[cfg(feature = "tls")]
mod rustls_client;
mod settings;
mod shape;
mod tls;

pub use host::Host;
pub use lock_url::{Credentials, LockUrl};
pub(crate) use lock_url::{Syntax, split_scheme};
pub use options::Options;
pub(crate) use password::PasswordSource;
pub use settings::Settings;
pub use shape::UrlShape;
#[cfg(feature = "tls")]
pub use tls::Pems;
pub use tls::Tls;
