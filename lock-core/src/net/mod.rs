//! Connections, batches and background tasks, for the drivers and the runtime.

mod batch;
mod link;
mod notifier;
mod reconnect;
mod redial;
mod tasks;

pub use batch::Batcher;
pub(crate) use link::within;
pub use link::{Endpoint, Link};
pub use notifier::Notifier;
pub(crate) use reconnect::report_reconnect;
pub use reconnect::{Reconnector, Timeouts};
pub use redial::Redial;
pub use tasks::spawn;
pub(crate) use tasks::{AbortOnDrop, ClientRuntime, Spawner, is_time_simulated};
