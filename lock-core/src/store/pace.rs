//! How long to wait between polls.

use std::time::Duration;

use tokio::time::Instant;

use crate::proto::EntryId;

/// The pause between polls of a queue that stands still.
pub(super) const POLL: Duration = Duration::from_millis(200);
/// The pause where hints are complete. Such a poll only makes up for a hint that was lost unnoticed.
pub(super) const RARE_POLL: Duration = Duration::from_secs(2);
/// The pause while a signal is awaited. Such a poll finds an entry that somebody else has removed.
pub(super) const SIGNAL_POLL: Duration = Duration::from_secs(1);
/// The pause of the next in line, if the store has signals but the holder has raised none.
pub(super) const QUICK_POLL: Duration = Duration::from_millis(80);
/// Once the queue has stood still for this long, that client polls as slowly as any other.
const QUICK_TIME: Duration = Duration::from_secs(10);
const SHORTEST: Duration = Duration::from_millis(1);

/// Follows how fast a queue moves, so that a client polls when its turn is near.
#[derive(Default)]
pub(super) struct Pace {
    /// The client's first entry that waits, how many must leave before its turn, and since when.
    waiting: Option<(EntryId, usize, Instant)>,
    /// The time that each of the last departures took.
    step: Duration,
}

impl Pace {
    pub(super) fn observe(&mut self, first: Option<(EntryId, usize)>, now: Instant) {
        if let (Some((id, distance)), Some((same, before, since))) = (first, self.waiting)
            && id == same
        {
            if distance >= before {
                return;
            }
            let step = (now - since).div_f64((before - distance) as f64);
            // A client that oversleeps its turn stalls the queue. If the others took that for its
            // pace, they would oversleep too.
            self.step = step.min(self.step.max(SHORTEST).mul_f64(1.25));
        }
        self.waiting = first.map(|(id, distance)| (id, distance, now));
    }

    /// Polls as if the queue had just moved.
    pub(super) fn hurry(&mut self, now: Instant) {
        if let Some((.., since)) = &mut self.waiting {
            *since = now;
        }
    }

    /// Whether the client is next in line, and has not been for long.
    pub(super) fn expects_turn(&self, now: Instant) -> bool {
        self.waiting.is_some_and(|(_, distance, since)| distance == 1 && now - since < QUICK_TIME)
    }

    /// Whether the queue has not moved for a while.
    pub(super) fn is_still(&self, now: Instant) -> bool {
        self.step >= POLL || self.waiting.is_some_and(|(.., since)| now - since >= POLL * 4)
    }

    /// Half the time that those ahead are likely to need. While nothing moves, it grows to `slowest`.
    pub(super) fn pause(&self, now: Instant, slowest: Duration) -> Duration {
        let Some((_, distance, since)) = self.waiting else { return slowest };
        let others = self.step.max(SHORTEST).mul_f64((distance - 1) as f64 / 2.0);
        others.min(RARE_POLL).max(((now - since) / 4).clamp(SHORTEST, slowest))
    }
}

/// When to read something again that expires in `left`. A store's clock may move in steps of a
/// second, which makes `left` too long by that much, so the last second is polled.
pub(super) fn look_again(left: Duration) -> Duration {
    let early = left.saturating_sub(Duration::from_secs(1)).min(Duration::from_secs(3600));
    early.max(left.clamp(SHORTEST, POLL))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn next_in_line_polls_fastest_and_an_idle_queue_slowest() {
        let (start, ms, mut pace) = (Instant::now(), Duration::from_millis, Pace::default());
        let mut pause_at = |millis, distance| {
            pace.observe(Some((EntryId(1), distance)), start + ms(millis));
            pace.pause(start + ms(millis), POLL)
        };
        assert_eq!(pause_at(0, 21), ms(10));
        assert_eq!(pause_at(10, 11), ms(5));
        assert_eq!(pause_at(190, 9), ms(5), "one stall is not the pace");
        assert_eq!(pause_at(200, 1), ms(1));
        assert_eq!(pause_at(240, 1), ms(10));
        assert_eq!(pause_at(5000, 1), POLL);
    }
}
