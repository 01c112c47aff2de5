//! Lock URLs and their settings. Nothing here knows a scheme.

mod host;
mod lock_url;
mod password;
mod query;
mod settings;
mod shape;
mod tls;

pub use host::Host;
pub use lock_url::{Credentials, LockUrl};
pub(crate) use lock_url::{Syntax, split_scheme};
pub(crate) use password::PasswordSource;
pub use settings::Settings;
pub use shape::UrlShape;
#[cfg(feature = "tls")]
pub use tls::Pems;
pub use tls::Tls;
