//! The backend without a server.

mod lock;
mod server;
mod session;

pub use lock::{MemoryLock, MemoryServer};
pub use session::MemoryBackend;
#[cfg(test)]
pub(crate) use session::MemoryDriver;
