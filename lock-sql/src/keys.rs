//! The settings of database URLs: ours, and those that the database's own client and the common
//! frameworks write. So an application's `DATABASE_URL` works as it is.

use std::{collections::BTreeMap, env};

use lock_core::{Error, Result, driver::LockUrl};

use self::Rule::{Ignored, Only, Used};

/// The spellings of a key with spaces between, the environment variable that stands in for it, and
/// what becomes of it.
pub(crate) type Key = (&'static str, &'static str, Rule);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rule {
    /// The code asks for it by its first spelling.
    Used,
    /// It is about pools, timeouts, encodings or the like, and has no bearing on locks or security.
    Ignored,
    /// It bears on security, and only these values can be honoured.
    Only(&'static [&'static str]),
}

const NO: &[&str] = &["false", "off", "no", "0"];

#[cfg(feature = "postgres")]
const TLS_VERSIONS: &[&str] = &["tlsv1", "tlsv1.1", "tlsv1.2", "tlsv1.3"];

const BOTH: &[Key] = &[
    ("table", "", Used),
    ("ssl", "", Used),
    ("sslaccept", "", Used),
    ("sslpassword sslidentity", "", Only(&[])),
    // Prisma and sqlx.
    ("connection_limit pool_timeout socket_timeout connect_timeout connect-timeout", "", Ignored),
    ("statement_cache_size statement-cache-capacity", "", Ignored),
    ("max_connection_lifetime max_idle_connection_lifetime", "", Ignored),
    // Rails, Django, Ecto and Doctrine.
    (
        "encoding pool reconnect timeout checkout_timeout idle_timeout reaping_frequency",
        "",
        Ignored,
    ),
    ("max_connections prepared_statements advisory_locks statement_limit", "", Ignored),
    ("conn_max_age conn_health_checks pool_size charset serverversion", "", Ignored),
    // JDBC and Go.
    (
        "connecttimeout sockettimeout tcpkeepalive timezone time-zone x-migrations-table",
        "",
        Ignored,
    ),
];

#[cfg(feature = "postgres")]
pub(crate) const POSTGRES: &[Key] = &[
    // libpq.
    ("host", "PGHOST", Used),
    ("hostaddr", "PGHOSTADDR", Used),
    ("port", "PGPORT", Used),
    ("dbname", "PGDATABASE", Used),
    ("user", "PGUSER", Used),
    ("password", "PGPASSWORD", Used),
    ("passfile", "PGPASSFILE", Used),
    ("service", "PGSERVICE", Used),
    ("servicefile", "PGSERVICEFILE", Used),
    ("options", "PGOPTIONS", Used),
    ("application_name applicationname", "PGAPPNAME", Used),
    ("channel_binding channelbinding", "PGCHANNELBINDING", Used),
    ("sslmode ssl-mode", "PGSSLMODE", Used),
    ("requiressl", "PGREQUIRESSL", Used),
    ("sslrootcert ssl-root-cert ssl-ca", "PGSSLROOTCERT", Used),
    ("sslcert ssl-cert", "PGSSLCERT", Used),
    ("sslkey ssl-key", "PGSSLKEY", Used),
    ("sslcrl", "PGSSLCRL", Used),
    ("sslcrldir", "PGSSLCRLDIR", Used),
    ("sslsni", "PGSSLSNI", Used),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", Only(TLS_VERSIONS)),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", Only(TLS_VERSIONS)),
    ("sslcertmode", "PGSSLCERTMODE", Only(&["allow", "disable"])),
    ("gssencmode", "PGGSSENCMODE", Only(&["disable", "prefer", "allow"])),
    ("require_auth", "PGREQUIREAUTH", Only(&[])),
    ("requirepeer", "PGREQUIREPEER", Only(&[])),
    ("replication", "", Only(NO)),
    ("min_protocol_version", "PGMINPROTOCOLVERSION", Only(&["3.0"])),
    ("scram_client_key scram_server_key", "", Only(&[])),
    ("oauth_issuer oauth_client_id oauth_client_secret oauth_scope", "", Only(&[])),
    (
        "target_session_attrs load_balance_hosts client_encoding fallback_application_name",
        "",
        Ignored,
    ),
    (
        "keepalives keepalives_idle keepalives_interval keepalives_count tcp_user_timeout",
        "",
        Ignored,
    ),
    ("sslnegotiation sslcompression sslkeylogfile max_protocol_version", "", Ignored),
    ("krbsrvname gsslib gssdelegation", "", Ignored),
    // Prisma, Rails, node-postgres, asyncpg and Supabase.
    ("schema", "", Used),
    ("search_path currentschema schema_search_path", "", Used),
    ("pgbouncer min_messages statement_timeout query_timeout uselibpqcompat supa", "", Ignored),
    ("idle_in_transaction_session_timeout lock_timeout prepared_statement_cache_size", "", Ignored),
    // JDBC.
    ("sslfactory", "", Only(&["org.postgresql.ssl.nonvalidatingfactory"])),
    ("sslhostnameverifier", "", Only(&[])),
    (
        "preparethreshold rewritebatchedinserts logintimeout stringtype targetservertype",
        "",
        Ignored,
    ),
    (
        "loadbalancehosts defaultrowfetchsize preferquerymode assumeminserverversion autosave",
        "",
        Ignored,
    ),
    // Go.
    ("pool_max_conns pool_min_conns pool_max_conn_lifetime pool_max_conn_idle_time", "", Ignored),
    ("default_query_exec_mode statement_cache_capacity binary_parameters", "", Ignored),
];

#[cfg(feature = "mysql")]
pub(crate) const MYSQL: &[Key] = &[
    ("socket unix_socket socketpath", "", Used),
    ("sslmode ssl-mode ssl_mode", "", Used),
    ("sslrootcert ssl-ca sslca ssl_ca serversslcert", "", Used),
    ("sslcert ssl-cert ssl_cert", "", Used),
    ("sslkey ssl-key ssl_key", "", Used),
    ("usessl", "", Used),
    ("requiressl", "", Used),
    ("verifyservercertificate ssl_verify_cert", "", Used),
    ("ssl_verify_identity", "", Used),
    ("allowpublickeyretrieval allownativepasswords", "", Only(&["true"])),
    ("allowcleartextpasswords allowoldpasswords", "", Only(NO)),
    ("sslcapath sslcipher enabledtlsprotocols tlsversions serverpubkey", "", Only(&[])),
    ("trustcertificatekeystoreurl clientcertificatekeystoreurl", "", Only(&[])),
    // Rails, SQLAlchemy and Node.
    ("collation read_timeout write_timeout strict use_unicode binary_prefix", "", Ignored),
    ("connectionlimit multiplestatements datestrings supportbignumbers", "", Ignored),
    // JDBC.
    (
        "useunicode characterencoding connectioncollation servertimezone connectiontimezone",
        "",
        Ignored,
    ),
    ("autoreconnect zerodatetimebehavior rewritebatchedstatements allowmultiqueries", "", Ignored),
    ("cacheprepstmts prepstmtcachesize prepstmtcachesqllimit useserverprepstmts", "", Ignored),
    ("uselegacydatetimecode createdatabaseifnotexist tinyint1isbit", "", Ignored),
    // Go.
    ("parsetime loc readtimeout writetimeout multistatements interpolateparams", "", Ignored),
    ("maxallowedpacket clientfoundrows columnswithalias rejectreadonly", "", Ignored),
];

/// Every spelling of `keys`, and of those that both databases have.
pub(crate) fn spellings(keys: &[Key]) -> Vec<&'static str> {
    BOTH.iter().chain(keys).flat_map(|(spellings, ..)| spellings.split(' ')).collect()
}

/// The values of a URL's keys, by their first spellings.
pub(crate) struct Values {
    in_url: BTreeMap<&'static str, String>,
    /// From the environment, or from files that the database's own client reads.
    defaults: BTreeMap<&'static str, String>,
    keys: &'static [Key],
}

impl Values {
    pub(crate) fn new(url: &LockUrl, keys: &'static [Key]) -> Result<Self> {
        let mut values = Self { in_url: BTreeMap::new(), defaults: BTreeMap::new(), keys };
        for (spellings, variable, rule) in BOTH.iter().chain(keys) {
            let mut given = spellings.split(' ').filter_map(|key| Some((key, url.setting(key)?)));
            match (given.next(), given.next()) {
                (Some((one, _)), Some((other, _))) if *rule == Used => {
                    return Err(Error::invalid(format!(
                        "{one} and {other} are the same setting; keep one"
                    )));
                }
                (Some((_, value)), _) => drop(values.in_url.insert(first(spellings), value.into())),
                (None, _) => {}
            }
            let default = env::var(variable).ok().filter(|value| !value.is_empty());
            values.defaults.extend(default.map(|value| (first(spellings), value)));
        }
        Ok(values)
    }

    pub(crate) fn in_url(&self, key: &str) -> Option<&str> {
        self.in_url.get(key).map(String::as_str)
    }

    pub(crate) fn default(&self, key: &str) -> Option<&str> {
        self.defaults.get(key).map(String::as_str)
    }

    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        self.in_url(key).or(self.default(key))
    }

    /// Reindexes what the environment says. Returns false if there is no such key.
    #[cfg(feature = "postgres")]
    pub(crate) fn set_default(&mut self, key: &str, value: String) -> bool {
        let is_meant = |(spellings, ..): &&Key| spellings.split(' ').any(|own| own == key);
        let found = BOTH.iter().chain(self.keys).find(is_meant);
        found.map(|(spellings, ..)| self.defaults.insert(first(spellings), value)).is_some()
    }

    /// Fails if a setting asks for a protection that this client cannot give.
    pub(crate) fn check(&self, url: &LockUrl) -> Result<()> {
        for (spellings, variable, rule) in BOTH.iter().chain(self.keys) {
            let Only(allowed) = rule else { continue };
            let mut given = spellings.split(' ').filter_map(|key| Some((key, url.setting(key)?)));
            let is_refused = |value: &str| !allowed.contains(&&*value.to_ascii_lowercase());
            let key = first(spellings);
            // The value is not shown, since it may be a secret.
            let source = match (given.find(|(_, value)| is_refused(value)), self.get(key)) {
                (Some((key, _)), _) => key.to_owned(),
                (None, Some(value)) if is_refused(value) && !variable.is_empty() => {
                    format!("{key}, from {variable} or the service file,")
                }
                (None, Some(value)) if is_refused(value) => {
                    format!("{key}, from the service file,")
                }
                _ => continue,
            };
            let limit = match allowed {
                [] => "lock-any cannot honour it".to_owned(),
                _ => format!("lock-any can honour only {}", allowed.join(" or ")),
            };
            return Err(Error::invalid(format!("{source} bears on security, and {limit}")));
        }
        Ok(())
    }
}

fn first(spellings: &'static str) -> &'static str {
    spellings.split(' ').next().unwrap_or_default()
}

/// The database in a framework's scheme, such as `jdbc:mysql` or `postgresql+psycopg2`.
pub(crate) fn database_of(scheme: &str) -> &str {
    let scheme = scheme.rsplit(':').next().unwrap_or_default().trim_start_matches("pdo-");
    scheme.split('+').next().unwrap_or_default()
}
