//! The URLs of this backend. The common settings are already checked; the rest is checked here.

use lock_core::{
    Error, ErrorKind, Result,
    driver::{Host, LockUrl, Settings},
};

#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) hosts: Vec<Host>,
    /// What the server asks of a new session. Empty if the URL has none.
    pub(crate) secret: String,
    pub(crate) settings: Settings,
}

impl Config {
    pub(crate) fn new(url: &LockUrl) -> Result<Self> {
        let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
        if url.hosts().len() > 1 {
            return invalid("toy servers share no locks; name only one");
        }
        if url.credentials().is_some() {
            return invalid("a toy server has no users; use ?secret=");
        }
        if !url.segments().is_empty() {
            return invalid("unexpected path; use ?namespace= to keep locks apart");
        }
        Ok(Self {
            hosts: url.hosts().to_vec(),
            secret: url.setting("secret").unwrap_or_default().to_owned(),
            settings: url.settings().clone(),
        })
    }

    /// The key of a name's queue on the server.
    pub(crate) fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.settings.namespace)
    }
}
