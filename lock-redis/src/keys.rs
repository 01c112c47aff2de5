//! The names of all keys and channels: `<prefix><namespace>:<name>` for a lock, and
//! `<prefix>{<that>}:<helper>` for what must share its cluster slot.

use std::hash::{BuildHasher, RandomState};

pub(crate) const ENTRIES: &str = "entries";
/// A lock's helper keys, in the order in which the script takes them.
pub(crate) const HELPERS: [&str; 4] = ["queue", ENTRIES, "members", "counter"];
/// Starts the names under which a server's marker and expiries are, and is that of their channel. No
/// lock has such a name, since names are escaped.
pub(crate) const GATE: &str = "%gate";
pub(crate) const MARKER: &str = "marker";
pub(crate) const EXPIRIES: &str = "expiries";
const SLOTS: u16 = 16384;

pub(crate) struct Keys {
    /// What every lock and channel starts with.
    start: String,
    /// The user's, which also stands before the hash tag.
    prefix: String,
}

impl Keys {
    pub(crate) fn new(prefix: &str, namespace: &str) -> Self {
        Self { start: format!("{prefix}{namespace}:"), prefix: prefix.to_owned() }
    }

    pub(crate) fn lock(&self, name: &str) -> String {
        [&self.start, name].concat()
    }

    /// Writes the key into `key`, whose memory a batch uses again and again.
    pub(crate) fn write_lock<'a>(&self, key: &'a mut String, name: &str) -> &'a str {
        key.clear();
        key.extend([&self.start, name]);
        key
    }

    /// As [`Self::write_lock`].
    pub(crate) fn write_helper<'a>(
        &self,
        key: &'a mut String,
        name: &str,
        helper: &str,
    ) -> &'a str {
        key.clear();
        key.extend([&self.prefix, "{", &self.start, name, "}:", helper]);
        key
    }

    pub(crate) fn helper(&self, name: &str, helper: &str) -> String {
        self.write_helper(&mut String::new(), name, helper).to_owned()
    }

    /// One of the keys that the names on a server share. The number picks their slot.
    pub(crate) fn of_gate(&self, number: u32, helper: &str) -> String {
        self.helper(&format!("{GATE}{number}"), helper)
    }

    /// What those keys have before their number.
    pub(crate) fn start_of_gates(&self) -> String {
        [&self.prefix, "{", &self.start, GATE].concat()
    }

    /// A channel that no other session has.
    pub(crate) fn new_channel(&self) -> String {
        self.lock(&format!("{:016x}", RandomState::new().hash_one(std::process::id())))
    }

    /// An escaped name has no braces, so its whole lock key is hashed, as its helpers' tag is.
    pub(crate) fn slot(&self, name: &str) -> u16 {
        crc16::State::<crc16::XMODEM>::calculate(self.lock(name).as_bytes()) % SLOTS
    }

    /// Matches the keys of the names that start with `start`. Only the prefix can have a character
    /// that means something in a pattern.
    pub(crate) fn pattern(&self, start: &str) -> String {
        format!("*{}*", self.lock(start).replace(['*', '?', '[', ']', '\\'], "?"))
    }

    /// The name whose lock `key` is.
    pub(crate) fn name_of_lock<'a>(&self, key: &'a str) -> Option<&'a str> {
        key.strip_prefix(&self.start)
    }

    /// The name whose queue `key` is.
    pub(crate) fn name_of_queue<'a>(&self, key: &'a str) -> Option<&'a str> {
        let (lock, helper) = key.strip_prefix(&self.prefix)?.strip_prefix('{')?.split_once("}:")?;
        self.name_of_lock(lock).filter(|_| helper == HELPERS[0])
    }
}
