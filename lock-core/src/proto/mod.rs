//! The lock's decisions, without any I/O.

mod clock;
mod gate;
pub mod label;
mod marker;
mod op;
pub(crate) mod queue;
mod record;
pub mod rule;
mod timing;

pub use clock::{SeenOverdue, ServerClock};
pub use gate::{Gate, Observed};
pub use marker::Cause;
pub use op::{Change, Entry, EntryId, EntryStatus, Op, Outcome, Pause, Position, Renewal, Stored};
pub(crate) use record::{Progress, Record, this_client};
pub(crate) use timing::{Backoff, deadline, late_join_pause, renewal_interval, renewal_timeout};
