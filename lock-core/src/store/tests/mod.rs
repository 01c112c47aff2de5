//! The protocol on paused time, on a store that loses replies, applies writes late and gives no hints.

mod fake;
mod protocol;
mod simulation;
