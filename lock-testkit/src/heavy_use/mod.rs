//! The tests that [`heavy_use!`](crate::heavy_use!) lists.

pub mod crowds;
pub mod late;
pub mod runtimes;
