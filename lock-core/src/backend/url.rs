//! How a URL finds its driver.

use super::traits::Driver;
use crate::{
    api::{Error, ErrorKind, Result},
    config::{LockUrl, Options, Syntax, UrlShape, split_scheme},
};

/// A kind of server: the URLs that name it, and the driver that speaks to it.
pub trait Backend: Send + Sync + 'static {
    /// The schemes of its URLs, without `://`.
    fn schemes(&self) -> &[&str];

    /// Whether it also takes a scheme that is not worth listing, such as a framework's spelling of one
    /// of its own. `scheme` is in lower case.
    fn has_alias(&self, _scheme: &str) -> bool {
        false
    }

    /// Its own URL keys, beside the common ones. Any other key is refused. The value of a key that
    /// ends in `password`, `secret` or `token` is kept out of messages.
    fn settings(&self) -> &[&str] {
        &[]
    }

    /// What its URLs have between the scheme and the settings.
    fn url_shape(&self, _scheme: &str) -> UrlShape {
        UrlShape::Hosts
    }

    /// The port of a host that is given without one. With a default, a URL must name a host, unless
    /// its shape says otherwise.
    fn default_port(&self, _scheme: &str) -> Option<u16> {
        None
    }

    /// Whether the scheme itself asks for TLS, as `https` does.
    fn implies_tls(&self, _scheme: &str) -> bool {
        false
    }

    /// Whether the driver honours [`LockUrl::tls`]. If not, a URL that asks for TLS is refused, so
    /// that it never connects in the clear.
    fn supports_tls(&self) -> bool {
        false
    }

    /// Checks the URL, and makes a driver for it. It does no I/O and needs no runtime, since it is
    /// also called only to check. A bad URL is [`InvalidInput`](ErrorKind::InvalidInput).
    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>>;
}

/// Finds the backend that has the URL's scheme, and has it check the URL. `options` override the
/// URL's settings.
pub fn parse_url<'a>(
    backends: &[&'a dyn Backend],
    url: &str,
    options: Options,
) -> Result<(&'a dyn Backend, LockUrl)> {
    let refusal = |problem: &str| {
        let schemes = backends.iter().flat_map(|backend| backend.schemes());
        let schemes: Vec<String> = schemes.map(|scheme| format!("{scheme}://")).collect();
        Error::invalid(format!("{problem}; the schemes are {}", schemes.join(", ")))
    };
    let url = trim_url(url);
    if url.is_empty() {
        return Err(refusal("the lock URL is empty"));
    }
    let backend_of = |spelling: &str| {
        let is_spelled = |scheme: &&str| scheme.eq_ignore_ascii_case(spelling);
        let mut all = backends.iter().copied();
        let listed = all.clone().find(|backend| backend.schemes().iter().any(is_spelled));
        listed.or_else(|| all.find(|backend| backend.has_alias(&spelling.to_ascii_lowercase())))
    };
    let names_a_file = |(spelling, _): &(&str, &str)| {
        let shape = |backend: &dyn Backend| backend.url_shape(&spelling.to_ascii_lowercase());
        backend_of(spelling).map(shape) == Some(UrlShape::File)
    };
    let Some((spelling, rest)) = split_scheme(url).or(url.split_once(':').filter(names_a_file))
    else {
        return Err(refusal("the lock URL does not start with a scheme"));
    };
    let Some(backend) = backend_of(spelling) else {
        return Err(refusal(&format!("unknown scheme {spelling:?} in the lock URL")));
    };
    let scheme = spelling.to_ascii_lowercase();
    let syntax = Syntax {
        shape: backend.url_shape(&scheme),
        default_port: backend.default_port(&scheme),
        implies_tls: backend.implies_tls(&scheme),
        own_keys: backend.settings(),
        scheme,
    };
    // A URL that this build cannot serve is still well-formed. It is refused on connecting.
    let check = |url: &LockUrl| match backend.driver(url) {
        Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
        _ => Ok(()),
    };
    Ok((backend, LockUrl::assemble(&syntax, rest, options, check)?))
}

/// The URL without the white space, quotes and byte order mark around it. Docker and some other readers
/// of env files leave the quotes on a value.
pub fn trim_url(url: &str) -> &str {
    fn trim(text: &str) -> &str {
        text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
    }
    let url = trim(url);
    let within = |quote| url.strip_prefix(quote)?.strip_suffix(quote);
    within('"').or(within('\'')).map_or(url, trim)
}

/// The driver to connect with.
pub(crate) fn driver_for(backend: &dyn Backend, url: &LockUrl) -> Result<Box<dyn Driver>> {
    let driver = backend.driver(url)?;
    if url.tls().is_some() && !backend.supports_tls() {
        let message = format!(
            "{url}: this build has no TLS for it; enable the `tls` feature, if its backend has one"
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(driver)
}
