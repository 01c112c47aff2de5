//! What drivers for networked servers have in common. A driver needs none of it.

mod batch;
pub(crate) mod executor;
pub mod label;
mod link;
mod reconnect;
pub(crate) mod runtime;
mod shrink;

pub use batch::Batcher;
pub use executor::spawn;
pub use link::{Endpoint, Link};
pub use reconnect::{Reconnector, Timeouts};
pub use shrink::shrink;
