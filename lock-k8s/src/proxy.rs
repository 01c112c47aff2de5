//! Reaches the API server through the proxy that kubectl would use.
//!
//! `kube` has features for proxies, but reads `NO_PROXY` by other rules: a stray comma is an error, a
//! domain does not cover its hosts, and it also overrides a kubeconfig's `proxy-url`.

use std::{env, net::IpAddr};

use http::Uri;
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{
                HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioExecutor,
};
use kube::{Client, client::ConfigExt};
use lock_core::{Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tower::{BoxError, ServiceBuilder};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b':').remove(b'%');

/// The proxy for the server of `config`, if any. `config` is left without one.
pub(crate) fn take(config: &mut kube::Config) -> Result<Option<Intercept>> {
    let variable = |name: &str| {
        let names = [name.to_owned(), name.to_ascii_lowercase()];
        names.into_iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
    };
    // `kube` has put HTTPS_PROXY there, unless the kubeconfig names a proxy.
    let of_environment = variable("HTTPS_PROXY").and_then(|url| url.parse().ok());
    let named = config.proxy_url.take().filter(|url| Some(url) != of_environment.as_ref());
    choose(&config.cluster_url, named.map(|url| url.to_string()), variable)
}

fn choose(
    server: &Uri,
    named: Option<String>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>> {
    let name = if server.scheme_str() == Some("http") { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let is_exempt = || is_exempt(server, &variable("NO_PROXY").unwrap_or_default());
    let Some(url) = named.or_else(|| variable(name).filter(|_| !is_exempt())) else {
        return Ok(None);
    };
    let proxy = Matcher::builder().all(with_escaped_password(&url)).build().intercept(server);
    let is_known =
        |proxy: &Intercept| !proxy.uri().scheme_str().unwrap_or_default().starts_with("socks4");
    // The URL is not shown, since it may have a password.
    let message = "the proxy's URL is not an http://, https:// or socks5:// one";
    proxy.filter(is_known).map(Some).ok_or_else(|| Error::invalid(message))
}

/// The matcher would take the rest of a password with `@` or `/` in it for the host, which messages show.
fn with_escaped_password(url: &str) -> String {
    let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
    match rest.rsplit_once('@') {
        Some((login, host)) => {
            format!("{scheme}://{}@{host}", utf8_percent_encode(login, ESCAPED))
        }
        None => url.to_owned(),
    }
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let default_port = if server.scheme_str() == Some("http") { 80 } else { 443 };
    let port = format!(":{}", server.port_u16().unwrap_or(default_port));
    // The matcher knows neither ports nor a leading `*`.
    let entries = no_proxy.split(',').map(|entry| {
        let entry = entry.trim();
        entry.strip_suffix(&port).unwrap_or(entry).trim_start_matches('*').trim_matches(['[', ']'])
    });
    let matcher = Matcher::builder().all("http://proxy").no(entries.collect::<Vec<_>>().join(","));
    host == "localhost"
        || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        || no_proxy.split(',').any(|entry| entry.trim() == "*")
        || matcher.build().intercept(server).is_none()
}

/// As `Client::try_from`, through `proxy`.
pub(crate) fn client(config: &kube::Config, proxy: &Intercept) -> kube::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    if proxy.uri().scheme_str().is_some_and(|scheme| scheme.starts_with("socks")) {
        let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.to_owned(), password.to_owned());
        }
        return client_on(config, config.rustls_https_connector_with_connector(socks)?);
    }
    let to_proxy = config.rustls_https_connector_with_connector(tcp)?;
    let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    client_on(config, config.rustls_https_connector_with_connector(tunnel)?)
}

fn client_on(
    config: &kube::Config,
    connector: impl legacy::connect::Connect + Clone + Send + Sync + 'static,
) -> kube::Result<Client> {
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).build(connector));
    Ok(Client::new(service, config.default_namespace.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_for(server: &str, named: Option<&str>, no_proxy: &str) -> Option<String> {
        let variable = |name: &str| match name {
            "HTTPS_PROXY" => Some("user:se@cr/et@proxy:3128".to_owned()),
            "NO_PROXY" => Some(no_proxy.to_owned()),
            _ => None,
        };
        let proxy = choose(&server.parse().unwrap(), named.map(str::to_owned), variable).unwrap();
        proxy.map(|proxy| proxy.uri().to_string())
    }

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        for (server, no_proxy, is_direct) in [
            ("https://api.corp.example:6443", "", false),
            ("https://api.corp.example:6443", ",api.corp.example,", true),
            ("https://api.corp.example:6443", "a, corp.example", true),
            ("https://api.corp.example:6443", ".corp.example", true),
            ("https://api.corp.example:6443", "*.corp.example", true),
            ("https://api.corp.example:6443", "api.corp.example:6443", true),
            ("https://api.corp.example:6443", "api.corp.example:443,p.example", false),
            ("https://10.96.0.1", "10.96.0.0/12", true),
            ("https://10.96.0.1", "*", true),
            ("https://[fd00::1]", "[fd00::1]:443", true),
            ("https://127.0.0.1:6443", "", true),
            ("http://api.corp.example", "", true),
        ] {
            let expected = (!is_direct).then(|| "http://proxy:3128/".to_owned());
            assert_eq!(proxy_for(server, None, no_proxy), expected, "{server} {no_proxy}");
        }
        assert!(proxy_for("https://127.0.0.1", Some("socks5://bastion:1080"), "*").is_some());
    }
}
