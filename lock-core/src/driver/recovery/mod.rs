//! Exclusion on a server that can forget a grant, or end one early.
//!
//! A guard stays valid for up to a TTL after its server has last confirmed it. So each of these finds
//! out how long to grant nothing, or to stop renewing:
//!
//! - [`Gate`]: after the server may have lost data;
//! - [`ServerClock`]: when the server says that a holder is overdue, though its clock may have stepped;
//! - [`Redial`]: when the URL leads to another server than the connection does.

mod clock;
mod gate;
mod marker;
mod redial;

pub use clock::{ServerClock, Sighting};
pub use gate::{Gate, Observed};
pub use marker::Cause;
pub use redial::Redial;
