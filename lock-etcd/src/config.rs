//! The URLs of this backend.

use lock_core::{
    Error, Result,
    driver::{Host, LockUrl, Settings},
};

pub(crate) struct Config {
    pub(crate) hosts: Vec<Host>,
    /// For the credentials and TLS.
    pub(crate) url: LockUrl,
    pub(crate) settings: Settings,
    /// What every key starts with.
    pub(crate) root: String,
}

impl Config {
    pub(crate) fn new(url: &LockUrl) -> Result<Self> {
        let invalid = |message| Err(Error::invalid(message));
        if !url.segments().is_empty() {
            return invalid(format!(
                "unexpected path {:?}; use ?namespace= to keep locks apart",
                url.path()
            ));
        }
        if url.credentials().is_some_and(|credentials| credentials.user.is_empty()) {
            return invalid("write credentials as user:password@".to_owned());
        }
        Ok(Self {
            hosts: url.hosts().to_vec(),
            url: url.clone(),
            settings: url.settings().clone(),
            root: format!(
                "{}{}/",
                url.setting("prefix").unwrap_or_default(),
                url.settings().namespace
            ),
        })
    }

    /// What the keys of a name start with.
    pub(crate) fn prefix(&self, name: &str) -> String {
        format!("{}{name}/", self.root)
    }
}
