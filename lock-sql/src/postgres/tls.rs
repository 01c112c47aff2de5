//! TLS, with the settings that only libpq has.

use lock_core::{Error, ErrorKind, Result, driver::Host};
use rustls::version;
use tokio::net::TcpStream;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::config::Config;

type Connector = <MakeRustlsConnect as MakeTlsConnect<TcpStream>>::TlsConnect;

pub(super) fn connector(Config { tls, values, .. }: &Config, host: &Host) -> Result<Connector> {
    let bound = |key| values.get(key).map(str::to_ascii_lowercase);
    let (least, most) = (bound("ssl_min_protocol_version"), bound("ssl_max_protocol_version"));
    let is_within = |name: &str| {
        least.as_deref().is_none_or(|least| least <= name)
            && most.as_deref().is_none_or(|most| name <= most)
    };
    let known = [("tlsv1.2", &version::TLS12), ("tlsv1.3", &version::TLS13)];
    let allowed =
        known.into_iter().filter_map(|(name, version)| is_within(name).then_some(version));
    let mut config = tls.client_config(&allowed.collect::<Vec<_>>())?;
    config.enable_sni = values.get("sslsni") != Some("0");
    let mut maker = MakeRustlsConnect::new(config);
    MakeTlsConnect::<TcpStream>::make_tls_connect(&mut maker, tls.name_of(host))
        .map_err(|error| Error::from_cause(ErrorKind::InvalidInput, error))
}
