//! Cuts what follows `scheme://` into its parts, which differ with the kind of server.

use super::query::has_password_setting;
use crate::api::{Error, Result};

/// What stands between the scheme and the settings in a backend's URLs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum UrlShape {
    /// `[user:password@]host[:port],...[/path]`.
    #[default]
    Hosts,
    /// As `Hosts`, and each host may start with `http://`, or with `https://`, which asks for TLS.
    Endpoints,
    /// As `Hosts`, but the password and the hosts may be left out, and a host may be the
    /// percent-encoded path of a Unix socket.
    Database,
    /// `[user[:password]@]path`, which may be relative. The `//` after the scheme may be left out.
    File,
}

/// Nothing here is decoded yet.
#[derive(Default)]
pub(super) struct Parts<'a> {
    pub(super) userinfo: String,
    pub(super) hosts: String,
    pub(super) path: String,
    pub(super) query: &'a str,
    pub(super) asks_for_tls: bool,
}

impl UrlShape {
    pub(super) fn cut(self, rest: &str) -> Result<Parts<'_>> {
        let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
        let parts = match self {
            Self::File => cut_file(location),
            Self::Endpoints => cut_endpoints(location)?,
            Self::Hosts | Self::Database => cut_hosts(location),
        };
        let is_plain_file =
            self == Self::File && parts.userinfo.is_empty() && !parts.path.contains(':');
        if parts.path.contains('@') && !is_plain_file {
            return Err(cut_password());
        }
        // Messages quote hosts and paths, and servers quote users.
        let user = parts.userinfo.split(':').next().unwrap_or_default();
        if [user, &parts.hosts, &parts.path].into_iter().any(has_password_setting) {
            return Err(Error::invalid(
                "the lock URL is malformed; its settings must start with `?`",
            ));
        }
        Ok(Parts { query, ..parts })
    }
}

/// An `@` after the hosts suggests a password with a bare `/` or `?`, which has been cut in two.
pub(super) fn cut_password() -> Error {
    Error::invalid(
        "the lock URL is malformed, and has an `@` after its hosts; in a password, write `/` as \
         %2F, `?` as %3F and `@` as %40",
    )
}

fn cut_hosts(location: &str) -> Parts<'static> {
    let (authority, path) = location.split_at(location.find('/').unwrap_or(location.len()));
    let (userinfo, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    Parts { userinfo: userinfo.into(), hosts: hosts.into(), path: path.into(), ..Parts::default() }
}

fn cut_endpoints(location: &str) -> Result<Parts<'static>> {
    let [is_plain, asks_for_tls] = ["http://", "https://"].map(|scheme| location.contains(scheme));
    if is_plain && asks_for_tls {
        return Err(Error::invalid("the lock URL has both http:// and https:// hosts"));
    }
    let location = location.replace("http://", "").replace("https://", "");
    Ok(Parts { asks_for_tls, ..cut_hosts(&location) })
}

fn cut_file(location: &str) -> Parts<'static> {
    // Without a password, only a `/` tells a folder whose name ends in `@` from a user.
    let is_userinfo = |text: &str| text.contains(':') || !text.contains('/');
    let at = location
        .rfind("@/")
        .filter(|at| !location.starts_with('/') && is_userinfo(&location[..*at]));
    let (userinfo, path) = at.map_or(("", location), |at| (&location[..at], &location[at + 1..]));
    Parts { userinfo: userinfo.into(), path: path.into(), ..Parts::default() }
}
