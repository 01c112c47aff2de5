//! URLs, as our backends take them.

use std::time::Duration;

use lock_any::{Config, ErrorKind, Options, Result};
use lock_core::driver::{LockUrl, MemoryBackend, parse_url};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::{prelude::*, test_runner::RngSeed};

fn parse_with(url: &str, options: Options) -> Result<LockUrl> {
    let backends = [
        &MemoryBackend as _,
        &lock_zk::ZkBackend as _,
        &lock_redis::RedisBackend as _,
        &lock_etcd::EtcdBackend as _,
    ];
    Ok(parse_url(&backends, url, options)?.1)
}

fn parse(url: &str) -> Result<LockUrl> {
    parse_with(url, Options::new())
}

fn seeded() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases: 2000, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

#[test]
fn urls_are_taken_as_people_type_them() {
    for (typed, meant) in [
        (" Memory://\n", "memory://"),
        ("memory:///", "memory://"),
        ("ZooKeeper://a, b:1,\n c/x/y/", "zookeeper://a:2181,b:1,c:2181/x/y"),
        ("valkey://[::1]/3", "valkey://[::1]:6379/3"),
        ("redis://:pw@h/?", "redis://h:6379"),
        ("redis+sentinel://a,b/main/2", "redis+sentinel://a:26379,b:26379/main/2"),
        ("rediss://h/00?replicas=2", "rediss://h:6379/00"),
        ("etcd://h?replicas=0", "etcd://h:2379"),
        ("'memory://?ttl=3s& Replicas=0'", "memory://"),
        ("redis+cluster://a/0", "redis+cluster://a:6379/0"),
        ("etcd://u:p@ss@[fe80::1]:1/", "etcd://[fe80::1]:1"),
        ("redis://h:6379?password=pw&db=2", "redis://h:6379"),
        ("redis+unix:///run/r.sock?password=pw", "redis+unix:///run/r.sock"),
        ("valkey+unix://u:pw@/run/r.sock", "valkey+unix:///run/r.sock"),
        ("etcd://http://h:2379,http://i", "etcd://h:2379,i:2379"),
        ("etcd://u:p@https://h", "etcd://h:2379"),
        (" \"redis://h\"\r\n", "redis://h:6379"),
        ("'zk://h?ttl=3s'", "zk://h:2181"),
        ("postgresql://u@a,b:1/db", "postgresql://a,b:1/db"),
        ("mariadb://u:p@h/db", "mariadb://h:3306/db"),
        ("\u{feff}redis://h\r\n", "redis://h:6379"),
        ("mysql://u:p@tcp(h:1)/db", "mysql://h:1/db"),
        ("sqlite:data/l.db", "sqlite://data/l.db"),
        ("kubernetes://shop", "kubernetes://shop"),
    ] {
        assert_eq!(typed.parse::<Config>().unwrap().to_string(), meant);
    }
    let settings = parse("etcd://h?TTL=1.5S&Fairness=UNFAIR&request_timeout=2MIN&")
        .unwrap()
        .settings()
        .clone();
    assert_eq!(settings.ttl, Duration::from_millis(1500));
    assert_eq!(settings.request_timeout, Duration::from_secs(120));
    assert!(format!("{settings:?}").contains("fairness: Unfair"));
}

#[test]
fn scheme_or_certificates_imply_tls() {
    for url in [
        "rediss://h",
        "valkeys://h",
        "zk://h?ca=f",
        "etcd://h?cert=c&key=k",
        "zk://h?tls=True",
        "etcd://https://h",
    ] {
        assert!(parse(url).unwrap().tls().is_some(), "{url}");
    }
    assert_eq!(parse("redis://h?tls=false").unwrap().tls(), None);
}

#[test]
fn options_override_the_url_only_where_they_are_set() {
    let options = Options::new().with_namespace("code");
    let settings =
        parse_with("memory://?namespace=url&ttl=3s", options).unwrap().settings().clone();
    assert_eq!((&*settings.namespace, settings.ttl), ("code", Duration::from_secs(3)));
}

#[test]
fn errors_name_the_cause() {
    for (url, cause) in [
        ("", "is empty"),
        ("localhost:6379", "does not start with a scheme"),
        ("http://h", "unknown scheme \"http\""),
        ("zk://", "host is missing"),
        ("zk://a,,b", "host is missing"),
        ("zk://h:0", "port of \"h\""),
        ("zk://::1", "write IPv6 as"),
        ("zk://h/a/..", "not a ZooKeeper path"),
        ("zk://:pw@h", "user:password@"),
        ("redis://a,b", "redis+sentinel://"),
        ("redis://h/zero", "database \"zero\""),
        ("redis+sentinel://h", "name the master"),
        ("redis+cluster://h/1", "unexpected path"),
        ("etcd://h/x", "?namespace="),
        ("memory://h", "takes no host"),
        ("etcd://h?tll=3s", "unknown setting \"tll\"; did you mean ttl?"),
        ("redis://h?colour=red", "replicas, recovery_wait"),
        ("etcd://h?ttl=10", "\"ttl=10\": expected a duration with a unit"),
        ("etcd://h?ttl=10M", "minutes or months"),
        ("redis://h?recovery_wait=1M", "minutes or months"),
        ("etcd://h?ttl=0s", "out of range"),
        ("etcd://h?ttl=1s&ttl=2s", "given twice"),
        ("etcd://h?namespace=a/b", "no namespace"),
        ("etcd://h?namespace=..", "no namespace"),
        ("etcd://h?max_waiters=0", "at least 1"),
        ("etcd://h?replicas=1", "unknown setting \"replicas\""),
        ("redis://h?replicas=all", "\"replicas=all\": expected a whole number"),
        ("etcd://h?cert=c", "both cert and key"),
        ("etcd://h?thread=main", "own or runtime"),
        ("etcd://h?recovery_wait=1s", "unknown setting"),
        ("redis://h?recovery_wait=15", "expected a duration with a unit"),
        ("redis://h?recovery_wiat=15s", "did you mean recovery_wait?"),
        ("rediss://h?tls=false", "contradicts"),
        ("redis://h/1?db=2", "database once"),
        ("redis://:a@h?password=b", "password is given twice"),
        ("redis://h?prefix=a{b}", "no braces"),
        ("redis+unix://r.sock", "absolute path"),
        ("etcd://http://a,https://b", "both http:// and https://"),
        ("zk://h?ssl_cert_reqs=none", "ca=FILE"),
    ] {
        let error = parse(url).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{url}");
        assert!(error.to_string().contains(cause), "{url}: {error}");
    }
}

#[test]
fn database_setting_that_cannot_be_honoured_or_is_misspelt_is_refused() {
    for (url, cause) in [
        ("postgres://h/d?gssencmode=require", "gssencmode bears on security"),
        ("postgres://h/d?require_auth=scram-sha-256", "require_auth bears on security"),
        ("postgres://h/d?sslpassword=hunter2", "sslpassword bears on security"),
        ("postgres://h/d?scram_client_key=hunter2", "scram_client_key bears on security"),
        ("jdbc:postgresql://h/d?sslfactory=my.Factory", "sslfactory bears on security"),
        ("postgres://h/d?ssl=true&sslmode=disable", "contradicts"),
        ("postgres://h/d?sslmode=require&ssl-mode=disable", "the same setting"),
        ("postgres://h/d?sslmod=require", "did you mean sslmode?"),
        ("postgres://h/d?name_space=a", "did you mean namespace?"),
        ("mysql://h/d?allowCleartextPasswords=true", "can honour only false"),
        ("mysql://h/d?tabel=a", "did you mean table?"),
    ] {
        let error = url.parse::<Config>().unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{url}: {error}");
    }
}

#[test]
fn credentials_may_be_settings() {
    let url = parse("redis://h?username=app&password=a%26b").unwrap();
    let credentials = url.credentials().unwrap();
    assert_eq!((&*credentials.user, &*credentials.password), ("app", "a&b"));
}

#[test]
fn socket_urls_take_a_user_alone_and_pass_for_password() {
    for (typed, user) in [
        ("redis+unix:///run/r.sock?pass=pw", ""),
        ("redis+unix:///run/r.sock?user=app&pass=pw", "app"),
        ("redis+unix://app@/run/r.sock?password=pw", "app"),
    ] {
        let url = parse(typed).unwrap();
        let credentials = url.credentials().unwrap();
        assert_eq!((&*credentials.user, &*credentials.password), (user, "pw"), "{typed}");
        assert_eq!(url.path(), "/run/r.sock");
    }
}

#[test]
fn misplaced_password_is_refused_and_not_quoted() {
    for url in [
        "redis://h?db=2%26password=hunter2",
        "redis://h?db=2%26pass=hunter2",
        "redis://h?password:hunter2",
        "redis://h?password%3Dhunter2",
        "redis://h?namespace=a%20sentinel_password=hunter2",
        "redis://h?username=a%26PASSWORD%3Dhunter2&password=x",
        "redis://h?ca=f%20password=hunter2",
        "redis://h?pass=x&pass=hunter2",
        "redis://h?pass=x&hunter2",
        "redis://h&pass=hunter2",
        "redis://h/2&pass=hunter2",
        "redis+unix:///r&pass=hunter2",
        "zk://h/a,pass=hunter2",
        "etcd://h?cert=c&key=k%26password=hunter2",
    ] {
        let error = parse(url).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{url}");
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{url}: {error}");
    }
}

#[test]
fn names_that_only_look_like_a_password_setting_are_taken() {
    for url in ["redis+sentinel://h/m?sentinel_password=password=y", "redis://h?prefix=bypass="] {
        assert!(parse(url).is_ok(), "{url}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_text_is_parsed_or_refused(
        start in "(zk|redis|redis\\+sentinel|etcd|memory)://|.{0,4}",
        rest in "([a1:/@,?&=%é .\\[\\]]|ttl=|[0-9]{1,22}|ms|::1|%ff){0,12}",
    ) {
        if let Err(error) = parse(&(start + &rest)) {
            prop_assert_eq!(error.kind(), ErrorKind::InvalidInput);
        }
    }

    #[test]
    fn encoded_password_arrives_whole(password in "(?s).{0,20}") {
        let url = format!("etcd://u:{}@h", utf8_percent_encode(&password, NON_ALPHANUMERIC));
        prop_assert_eq!(parse(&url).unwrap().credentials().unwrap().password.clone(), password);
    }

    #[test]
    fn password_is_never_shown_however_it_is_mistyped(
        password in "[0-9]{0,2}[/?#@:&=, %]{0,2}secret[/?#@:&=, %]{0,2}(secret)?",
        url in prop::sample::select(vec![
            "zk://u:PW@h", "redis://:PW@h/x", "redis://PW@h", "u:PW@h", "etcd://u:PW@h?ttl=1",
            "redis://h?password=PW", "redis://h/2&password=PW", "redis://h&password=PW", "redis+unix://:PW@/r",
            "redis+unix:///r?db=1?password=PW", "etcd://http://u:PW@h", "'redis://:PW@h",
            "redis+sentinel://h/m?sentinel_password=PW", "redis+sentinel://h/m?ttl=1s?sentinel_password=PW@",
        ]),
    ) {
        let shown = format!("{:?}", parse(&url.replace("PW", &password)));
        prop_assert!(!shown.contains("secret"), "{shown}");
    }
}
