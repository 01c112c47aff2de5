//! The URLs of this backend.

use lock_core::{
    Error, Result,
    driver::{Host, LockUrl, Settings, Tls},
};

pub(crate) struct Config {
    pub(crate) hosts: Vec<Host>,
    /// For the credentials.
    pub(crate) url: LockUrl,
    pub(crate) chroot: Vec<String>,
    pub(crate) tls: Option<Tls>,
    pub(crate) settings: Settings,
}

impl Config {
    pub(crate) fn new(url: &LockUrl) -> Result<Self> {
        let invalid = |message| Err(Error::invalid(message));
        if !url.segments().iter().all(|segment| is_node_name(segment)) {
            return invalid(format!("the chroot {:?} is not a ZooKeeper path", url.path()));
        }
        if url.credentials().is_some_and(|credentials| credentials.user.is_empty()) {
            return invalid("write credentials as user:password@".to_owned());
        }
        if url.tls().is_some_and(|tls| tls.unverified || tls.server_name.is_some()) {
            return invalid("ZooKeeper's client always verifies the host's own name, so it takes neither \
                            server_name nor ssl_cert_reqs=none; give a self-signed certificate as ca=FILE".to_owned());
        }
        Ok(Self {
            hosts: url.hosts().to_vec(),
            url: url.clone(),
            chroot: url.segments().to_vec(),
            tls: url.tls().cloned(),
            settings: url.settings().clone(),
        })
    }
}

fn is_node_name(text: &str) -> bool {
    let refused =
        |c: char| c == '/' || c.is_control() || matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
    !matches!(text, "." | "..") && !text.contains(refused)
}
