use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::prelude::*;

use super::*;
use crate::{Fairness, driver::support::seeded};

fn parse(url: &str) -> Result<Target> {
    Target::parse(url, Options::new())
}

#[test]
fn urls_are_taken_as_people_type_them() {
    for (typed, meant) in [
        (" Memory://\n", "memory://"),
        ("memory:///", "memory://"),
        ("ZooKeeper://a, b:1,\n c/x/y/", "zk://a:2181,b:1,c:2181/x/y"),
        ("valkey://[::1]/3", "redis://[::1]:6379/3"),
        ("redis://:pw@h/?", "redis://h:6379"),
        ("redis+sentinel://a,b/main/2", "redis+sentinel://a:26379,b:26379/main/2"),
        ("redis+cluster://a/0", "redis+cluster://a:6379"),
        ("etcd://u:p@ss@[fe80::1]:1/", "etcd://[fe80::1]:1"),
    ] {
        assert_eq!(parse(typed).unwrap().to_string(), meant);
    }
    let settings = parse("etcd://h?TTL=1.5S&Fairness=UNFAIR&request_timeout=2M&").unwrap().settings;
    assert_eq!(settings.ttl, Duration::from_millis(1500));
    assert_eq!(settings.request_timeout, Duration::from_secs(120));
    assert_eq!(settings.fairness, Fairness::Unfair);
}

#[test]
fn scheme_or_certificates_imply_tls() {
    for url in
        ["rediss://h", "valkeys://h", "zk://h?ca=f", "etcd://h?cert=c&key=k", "zk://h?tls=True"]
    {
        assert!(parse(url).unwrap().tls.is_some(), "{url}");
    }
    assert_eq!(parse("redis://h?tls=false").unwrap().tls, None);
}

#[test]
fn options_override_the_url_only_where_they_are_set() {
    let options = Options::new().with_namespace("code");
    let settings = Target::parse("memory://?namespace=url&ttl=3s", options).unwrap().settings;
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
        ("etcd://h?tll=3s", "unknown setting \"tll\""),
        ("etcd://h?ttl=10", "\"ttl=10\": expected a duration with a unit"),
        ("etcd://h?ttl=0s", "out of range"),
        ("etcd://h?ttl=1s&ttl=2s", "given twice"),
        ("etcd://h?namespace=a/b", "no namespace"),
        ("etcd://h?namespace=..", "no namespace"),
        ("etcd://h?max_waiters=0", "at least 1"),
        ("etcd://h?replicas=1", "only for Redis"),
        ("etcd://h?cert=c", "both cert and key"),
        ("rediss://h?tls=false", "contradicts"),
    ] {
        let error = parse(url).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{url}");
        assert!(error.to_string().contains(cause), "{url}: {error}");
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
        prop_assert_eq!(parse(&url).unwrap().credentials.unwrap().password, password);
    }

    #[test]
    fn password_is_never_shown_however_it_is_mistyped(
        password in "[0-9]{0,2}[/?#@:&=, %]{0,2}secret[/?#@:&=, %]{0,2}(secret)?",
        url in prop::sample::select(vec![
            "zk://u:PW@h", "redis://:PW@h/x", "redis://PW@h", "u:PW@h", "etcd://u:PW@h?ttl=1",
            "redis+sentinel://h/m?sentinel_password=PW", "redis+sentinel://h/m?ttl=1s?sentinel_password=PW@",
        ]),
    ) {
        let shown = format!("{:?}", parse(&url.replace("PW", &password)).map(|target| target.to_string()));
        prop_assert!(!shown.contains("secret"), "{shown}");
    }
}
