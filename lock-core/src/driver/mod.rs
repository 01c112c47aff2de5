//! The seam between the engine and a backend. Applications and libraries need nothing from here.
//!
//! A [`Backend`] turns a [`LockUrl`] into a [`Driver`], which opens [`Session`]s. Those only speak
//! the server's protocol. The [`Engine`] owns all policy: ids, local queues, timeouts, cancellation,
//! retries, renewal and deadlines.
//!
//! `lock_any::register` makes a backend available by URL, and
//! [`wrap_backend!`](crate::wrap_backend) gives it a client type of its own.

pub(crate) mod backend;
pub(crate) mod entry;
pub mod recovery;
pub mod rule;
pub(crate) mod session;
pub(crate) mod timing;
pub mod util;

pub use backend::{Backend, parse_url, trim_url};
pub use entry::{Entry, EntryId, Pause, Place, Renewal, Roster, Standing, Stored, Wake};
pub use session::{Driver, Session};

#[cfg(feature = "tls")]
pub use crate::url::Pems;
pub use crate::{
    engine::Engine,
    host::Process,
    memory::MemoryBackend,
    url::{Credentials, Host, LockUrl, Settings, Tls, UrlShape},
};
