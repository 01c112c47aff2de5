//! The engine alone, on paused time.

mod drivers;
mod requests;

use super::Engine;

impl Engine {
    pub(crate) fn has_no_queues(&self) -> bool {
        self.0.table.is_empty()
    }
}
