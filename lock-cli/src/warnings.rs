//! Prints the warnings about runs that the library only logs, such as a scheduled time that was missed.

use std::fmt::Debug;

use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{
    Layer, Registry,
    filter::Targets,
    layer::{Context, SubscriberExt},
};

use crate::text;

/// A program that has installed a subscriber of its own keeps that.
pub(crate) fn print_from_now_on() {
    let about_runs = ["lock_core::recipes::once", "lock_core::recipes::job"];
    let filter = Targets::new().with_targets(about_runs.map(|target| (target, Level::WARN)));
    let _ = tracing::subscriber::set_global_default(Registry::default().with(Printer).with(filter));
}

struct Printer;

impl<S: Subscriber> Layer<S> for Printer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut parts = Vec::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => parts.insert(0, format!("{value:?}")),
            name => parts.push(format!("{name} {value:?}")),
        });
        text::complain(&parts.join("; "));
    }
}
