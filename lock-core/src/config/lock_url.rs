//! Takes a URL apart. An error quotes what is wrong, unless that could be part of a password.

use std::{collections::BTreeMap, fmt, time::Duration};

use super::{
    host::Host,
    password::PasswordSource,
    query::{self, Query, decode},
    settings::Settings,
    shape::{Parts, UrlShape, cut_password},
    tls::Tls,
};
use crate::{
    api::{Error, ErrorKind, Result, duration},
    config::Options,
};

/// The `user:password@` of a URL. `Debug` hides the password.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// Empty in `:password@`.
    pub user: String,
    /// The password, decoded.
    pub password: String,
}

impl Credentials {
    /// Credentials that a backend has from settings of its own.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: user.into(), password: password.into() }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("user", &self.user).finish_non_exhaustive()
    }
}

/// What a backend says about the URLs of one scheme.
pub(crate) struct Syntax<'a> {
    pub(crate) scheme: String,
    pub(crate) shape: UrlShape,
    pub(crate) default_port: Option<u16>,
    pub(crate) implies_tls: bool,
    pub(crate) own_keys: &'a [&'a str],
}

/// A lock URL, taken apart: `scheme://[user:password@][host[:port],...][/path][?key=value&...]`.
///
/// `Display` and `Debug` show the scheme, hosts and path, and never a secret.
#[derive(Clone)]
pub struct LockUrl {
    scheme: String,
    hosts: Vec<Host>,
    credentials: Option<Credentials>,
    password_source: Option<PasswordSource>,
    path: String,
    segments: Vec<String>,
    tls: Option<Tls>,
    settings: Settings,
    own_settings: BTreeMap<String, String>,
}

impl LockUrl {
    /// Has the client run on the runtime that makes it, whatever `thread` says. That is for a
    /// runtime on which nothing can block.
    pub fn stay_on_runtime(&mut self) {
        self.settings.own_thread = false;
    }

    /// Sets [`Settings::read_only`]. Such a client is granted nothing, so it has no loss of data to
    /// wait out.
    pub fn make_read_only(&mut self) {
        (self.settings.read_only, self.settings.allow_data_loss) = (true, true);
    }

    /// The scheme, in lower case and without `://`.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// The hosts, in the URL's order. See [`Backend::default_port`](crate::driver::Backend::default_port).
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// The user and password, if the URL has any. To log in, use
    /// [`current_credentials`](Self::current_credentials).
    pub fn credentials(&self) -> Option<&Credentials> {
        self.credentials.as_ref()
    }

    /// The credentials for a new connection, with the password that `password_file` or the
    /// program's callback gives now.
    pub async fn current_credentials(&self) -> Result<Option<Credentials>> {
        let mut credentials = self.credentials.clone();
        if let Some((credentials, source)) = credentials.as_mut().zip(self.password_source.as_ref())
        {
            credentials.password = source.get().await?;
        }
        Ok(credentials)
    }

    /// The decoded path: empty, or starting with `/`. That of a [file](UrlShape::File) may be relative.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The parts of the path that are not empty, each decoded by itself.
    pub fn segments(&self) -> &[String] {
        &self.segments
    }

    /// The TLS settings, if the URL asks for TLS.
    pub fn tls(&self) -> Option<&Tls> {
        self.tls.as_ref()
    }

    /// The settings that every backend has.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The decoded value of one of the backend's own settings.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.own_settings.get(&key.to_ascii_lowercase()).map(String::as_str)
    }

    /// As [`setting`](Self::setting), for a duration that is written as `ttl` is.
    pub fn duration(&self, key: &str) -> Result<Option<Duration>> {
        let parse =
            |value| duration::parse(value).map_err(|cure| query::bad_value(key, value, cure));
        self.setting(key).map(parse).transpose()
    }

    /// Parses what follows `scheme://`, and has the backend `check` the result.
    pub(crate) fn assemble(
        syntax: &Syntax<'_>,
        rest: &str,
        overrides: Options,
        check: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Self> {
        let parts = syntax.shape.cut(rest)?;
        let url = Self::from_parts(syntax, &parts, overrides);
        match url.and_then(|url| check(&url).map(|()| url)) {
            Err(error) if error.kind() != ErrorKind::InvalidInput => Err(error),
            Err(_) if parts.query.contains('@') => Err(cut_password()),
            Err(error) => Err(error.context(format_args!("bad {}:// URL", syntax.scheme))),
            Ok(url) => Ok(url),
        }
    }

    fn from_parts(syntax: &Syntax<'_>, parts: &Parts<'_>, overrides: Options) -> Result<Self> {
        let query = Query::parse(parts.query, syntax.own_keys)?;
        let has_callback = overrides.password_source.is_some();
        let credentials = credentials(syntax.shape, &parts.userinfo, &query, has_callback)?;
        let Query { options, own, .. } = query;
        let options = overrides.or(options);
        let segments = parts.path.split('/').filter(|segment| !segment.is_empty());
        Ok(Self {
            scheme: syntax.scheme.clone(),
            hosts: parse_hosts(&parts.hosts, syntax)?,
            credentials,
            path: decode(&parts.path)?,
            segments: segments.map(decode).collect::<Result<_>>()?,
            tls: Tls::from_options(&options, syntax.implies_tls || parts.asks_for_tls)?,
            settings: Settings::new(&options)?,
            own_settings: own,
            password_source: options.password_source,
        })
    }
}

impl fmt::Display for LockUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<String> = self.hosts.iter().map(Host::to_string).collect();
        write!(f, "{}://{}", self.scheme, hosts.join(","))?;
        if !self.path.is_empty() && !self.path.starts_with('/') {
            return f.write_str(&self.path);
        }
        self.segments.iter().try_for_each(|segment| write!(f, "/{segment}"))
    }
}

impl fmt::Debug for LockUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LockUrl").field(&format_args!("{self}")).field(&self.settings).finish()
    }
}

/// The scheme as it is spelled, and what follows `://`.
pub(crate) fn split_scheme(url: &str) -> Option<(&str, &str)> {
    let is_plain = |scheme: &str| {
        let scheme = scheme.trim_start_matches("jdbc:").trim_start_matches("r2dbc:");
        scheme.bytes().all(|b| b.is_ascii_alphanumeric() || b"+-._".contains(&b))
    };
    url.split_once("://").filter(|(scheme, _)| is_plain(scheme))
}

/// The user and the password may each stand before the hosts or among the settings.
fn credentials(
    shape: UrlShape,
    userinfo: &str,
    query: &Query,
    has_callback: bool,
) -> Result<Option<Credentials>> {
    let (user, password) = match userinfo.split_once(':') {
        Some((user, password)) => (user, Some(decode(password)?)),
        None => (userinfo, None),
    };
    let user = Some(decode(user)?).filter(|user| !user.is_empty());
    if user.is_some() && query.user.is_some() {
        return Err(Error::invalid("the user is given twice; keep one"));
    }
    let has_file = query.options.password_source.is_some();
    let is_typed = password.as_ref().is_some_and(|password| !password.is_empty());
    if usize::from(is_typed) + usize::from(query.password.is_some()) + usize::from(has_file) > 1 {
        return Err(Error::invalid("the password is given twice; keep one"));
    }
    let password =
        query.password.clone().or(password).or((has_file || has_callback).then(String::new));
    match (user.or(query.user.clone()), password) {
        (None, None) => Ok(None),
        (Some(_), None) if shape != UrlShape::Database => {
            Err(Error::invalid("write credentials as user:password@, or as :password@"))
        }
        (user, password) => {
            Ok(Some(Credentials::new(user.unwrap_or_default(), password.unwrap_or_default())))
        }
    }
}

fn parse_hosts(list: &str, syntax: &Syntax<'_>) -> Result<Vec<Host>> {
    let (port, is_database) = (syntax.default_port, syntax.shape == UrlShape::Database);
    if list.is_empty() && (port.is_none() || is_database || syntax.shape == UrlShape::File) {
        return Ok(Vec::new());
    }
    let parse = |host: &str| match host.get(..3) {
        Some("%2F" | "%2f") if is_database => Host::parse_socket(host, port.unwrap_or(0)),
        // Go's MySQL driver writes `tcp(host:port)`.
        Some("tcp") if is_database && host.starts_with("tcp(") => {
            Host::parse(host.trim_start_matches("tcp(").trim_end_matches(')'), port.unwrap_or(0))
        }
        _ => Host::parse(host, port.unwrap_or(0)),
    };
    list.split(',').map(str::trim).map(parse).collect()
}
