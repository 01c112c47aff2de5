//! Where a measurement runs. Servers start when the first measurement needs them.

use std::{cell::OnceCell, time::Duration};

use lock_core::Options;
use lock_testkit::{Proxy, Servers, Setup, Site};

use crate::target::{Scheme, Target};

pub(crate) struct Stage {
    pub(crate) label: String,
    pub(crate) scheme: Scheme,
    pub(crate) takes_peers: bool,
    source: Result<Setup, String>,
    rtt: Option<Duration>,
    running: OnceCell<Running>,
}

pub(crate) struct Running {
    pub(crate) url: String,
    pub(crate) target: Target,
    site: Site,
    own: bool,
    _proxies: Vec<Proxy>,
}

impl Running {
    /// The servers, if they are the benchmark's own.
    pub(crate) fn servers(&self) -> Option<&Servers> {
        self.own.then(|| self.site.servers())
    }
}

impl Stage {
    pub(crate) fn own(label: &str, scheme: Scheme, setup: Setup, rtt: Option<Duration>) -> Self {
        Self {
            label: label.to_owned(),
            scheme,
            takes_peers: true,
            source: Ok(setup.stock()),
            rtt,
            running: OnceCell::new(),
        }
    }

    pub(crate) fn users(url: &str, rtt: Option<Duration>) -> Self {
        let target = Target::parse(url, Options::new()).unwrap();
        Self {
            label: target.url.to_string(),
            scheme: target.scheme,
            takes_peers: target.takes_peers(),
            source: Err(url.to_owned()),
            rtt,
            running: OnceCell::new(),
        }
    }

    /// `warm_up` runs once, when the servers have just started.
    pub(crate) fn running(&self, warm_up: impl FnOnce(&Running)) -> &Running {
        self.running.get_or_init(|| {
            let site =
                self.source.clone().map_or_else(|url| Site::at(&url), |setup| setup.start().into());
            let (site, proxies) =
                if self.rtt.is_some() { site.proxied() } else { (site, Vec::new()) };
            proxies.iter().for_each(|proxy| proxy.delay(self.rtt.unwrap_or_default() / 2));
            // A namespace of its own, whatever the URL says, so that it disturbs no real lock.
            let options =
                Options::new().with_namespace(format!("lock-bench-{:08x}", fastrand::u32(..)));
            let url = site.url("");
            let target = Target::parse(&url, options).unwrap();
            let running =
                Running { url, target, site, own: self.source.is_ok(), _proxies: proxies };
            warm_up(&running);
            running
        })
    }
}
