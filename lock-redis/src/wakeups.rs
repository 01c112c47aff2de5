//! Passes the messages that the script publishes on to the names that wait for them.

use std::{mem, str, sync::Arc, time::Duration};

use foldhash::HashMap;
use lock_core::driver::{
    EntryId,
    util::{Notifier, shrink},
};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use crate::protocol::Grant;

/// A server that evicts the marker again and again would otherwise keep every client busy.
const BETWEEN_URGENT_RENEWALS: Duration = Duration::from_millis(500);

pub(crate) struct Wakeups {
    /// The session's own channel.
    pub(crate) channel: String,
    /// By the entries that wait, or are about to.
    mailboxes: Mutex<HashMap<EntryId, Arc<Mailbox>>>,
    /// By [`watch_id`](crate::protocol::watch_id).
    pub(crate) watchers: Notifier,
    needs_renewal: Notify,
    next_urgent_renewal: Mutex<Instant>,
}

/// What one name has been told.
pub(crate) struct Mailbox {
    /// For each entry its grant, or `None` if it should check for itself.
    messages: Mutex<Vec<(EntryId, Option<Grant>)>>,
    /// When something ahead may expire.
    alarm: Mutex<Instant>,
    pub(crate) changed: Notify,
}

impl Mailbox {
    pub(crate) fn new(alarm: Instant) -> Arc<Self> {
        Arc::new(Self {
            messages: Mutex::default(),
            alarm: Mutex::new(alarm),
            changed: Notify::new(),
        })
    }

    pub(crate) fn take_messages(&self) -> Vec<(EntryId, Option<Grant>)> {
        mem::take(&mut self.messages.lock())
    }

    pub(crate) fn alarm(&self) -> Instant {
        *self.alarm.lock()
    }

    pub(crate) fn set_alarm(&self, wait: Duration) {
        *self.alarm.lock() = Instant::now() + wait.min(Duration::from_secs(3600));
    }
}

impl Wakeups {
    pub(crate) fn new(channel: String) -> Arc<Self> {
        let (mailboxes, watchers, needs_renewal) = Default::default();
        let next_urgent_renewal = Mutex::new(Instant::now());
        Arc::new(Self { channel, mailboxes, watchers, needs_renewal, next_urgent_renewal })
    }

    /// Asks for a renewal at once: the server has hung up, has lost its marker, or is new.
    pub(crate) fn ask_for_renewal(&self) {
        self.needs_renewal.notify_one();
    }

    pub(crate) async fn needs_renewal(&self) {
        let next = *self.next_urgent_renewal.lock();
        sleep_until(next).await;
        self.needs_renewal.notified().await;
        *self.next_urgent_renewal.lock() = Instant::now() + BETWEEN_URGENT_RENEWALS;
    }

    /// Has the entry's messages go to `mailbox`, from now on. An earlier one no longer counts.
    pub(crate) fn register(&self, id: EntryId, mailbox: &Arc<Mailbox>) {
        mailbox.messages.lock().retain(|(other, _)| *other != id);
        self.mailboxes.lock().insert(id, mailbox.clone());
    }

    pub(crate) fn unregister(&self, id: EntryId) {
        let mut mailboxes = self.mailboxes.lock();
        mailboxes.remove(&id);
        shrink(&mut mailboxes);
    }

    /// Takes a message from a script: `<id> <sequence> [safe]` for a grant, `<id>` alone, or `lost`.
    pub(crate) fn receive(&self, message: &[u8]) {
        let mut words = str::from_utf8(message).unwrap_or_default().split(' ');
        let first = words.next().unwrap_or_default();
        if first == "lost" {
            self.ask_for_renewal();
        } else if let Some(id) = EntryId::parse(first) {
            self.watchers.notify(first);
            let sequence = words.next().and_then(|sequence| sequence.parse().ok());
            let is_safe = words.next() == Some("safe");
            self.tell(id, sequence.map(|sequence| Grant { sequence, is_safe }));
        }
    }

    pub(crate) fn tell(&self, id: EntryId, grant: Option<Grant>) {
        if let Some(mailbox) = self.mailboxes.lock().get(&id) {
            mailbox.messages.lock().push((id, grant));
            mailbox.changed.notify_one();
        }
    }

    pub(crate) fn set_alarm(&self, id: EntryId, wait: Duration) {
        if let Some(mailbox) = self.mailboxes.lock().get(&id) {
            mailbox.set_alarm(wait);
            mailbox.changed.notify_one();
        }
    }
}
