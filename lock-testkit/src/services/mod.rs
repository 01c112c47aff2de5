//! The tests that [`services!`](crate::services!) and [`service_faults!`](crate::service_faults!) list.

pub mod faults;
pub mod keep;
pub mod recipes;
pub mod watch;
