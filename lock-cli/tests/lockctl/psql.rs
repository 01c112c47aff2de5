//! `lockctl` connects, and verifies a server, wherever `psql` does, given the same URL and environment.

use std::{fs::Permissions, os::unix::fs::PermissionsExt, sync::Arc};

use lock_testkit::{Setup, support::Certificates};

use super::*;

#[test]
fn server_with_an_authority_is_verified() {
    is_verified_as_by_psql(Certificates::generate());
}

#[test]
fn self_signed_server_is_verified() {
    is_verified_as_by_psql(Certificates::generate_self_signed());
}

fn is_verified_as_by_psql(ours: Certificates) {
    let (ours, theirs) = (Arc::new(ours), Certificates::generate());
    let servers = Setup::new(Backend::Postgres).tls(ours.clone(), false).start();
    let files = [ours.file("ca.crt"), theirs.file("ca.crt")];
    let [right, wrong] = files.each_ref().map(|file| file.to_str().unwrap());
    let in_home = |file: &str, name: &str| {
        let home = TempDir::new().unwrap();
        fs::create_dir(home.path().join(".postgresql")).unwrap();
        fs::copy(file, home.path().join(".postgresql").join(name)).unwrap();
        home
    };
    let homes = [in_home(right, "unused"), in_home(right, "root.crt"), in_home(wrong, "root.crt")];
    let [empty, right_home, wrong_home] =
        homes.each_ref().map(|home| home.path().to_str().unwrap());

    let (require, verify_ca, verify_full) =
        ("sslmode=require", "sslmode=verify-ca", "sslmode=verify-full");
    let named_right = format!("{require}&sslrootcert={right}");
    let common_right = format!("ca={right}");
    // The settings, the environment, and what `lockctl` must say if it is to refuse.
    let cases: [(_, &[_], _); _] = [
        (require, &[], None),
        (require, &[("PGSSLROOTCERT", right)], None),
        (require, &[("PGSSLROOTCERT", wrong)], Some("certificate")),
        (require, &[("HOME", right_home)], None),
        (require, &[("HOME", wrong_home)], Some("certificate")),
        (&named_right, &[("HOME", wrong_home), ("PGSSLROOTCERT", wrong)], None),
        ("", &[("PGSSLMODE", "require"), ("HOME", wrong_home)], Some("certificate")),
        ("", &[("PGREQUIRESSL", "1"), ("HOME", wrong_home)], Some("certificate")),
        (verify_ca, &[("HOME", right_home)], None),
        (verify_ca, &[("SSL_CERT_FILE", right)], Some("own authority")),
        (verify_full, &[("HOME", wrong_home), ("SSL_CERT_FILE", right)], Some("certificate")),
        ("sslmode=require&sslrootcert=system", &[], Some("needs sslmode=verify-full")),
        (verify_ca, &[("PGSSLROOTCERT", "system"), ("SSL_CERT_FILE", right)], Some("verify-full")),
        (
            "sslrootcert=system",
            &[("SSL_CERT_FILE", wrong), ("HOME", right_home)],
            Some("certificate"),
        ),
        (&common_right, &[("HOME", wrong_home)], None),
        ("", &[("PGSERVICE", "shop")], Some("is in none of")),
        ("", &[("PGGSSENCMODE", "require")], Some("PGGSSENCMODE")),
        (verify_full, &[("HOME", right_home), ("PGSSLCRL", "/revoked.crl")], Some("revocation")),
    ];
    for (settings, environment, refusal) in cases {
        let mut list = Command::new(LOCKCTL);
        list.env_clear().env("HOME", empty).envs(environment.iter().copied());
        list.args(["list", "--url", &with_defaults(&format!("{}?{settings}", servers.url()))]);
        let (code, said) = outcome(&mut list);
        let is_expected = refusal.map_or(code == 0, |words| code != 0 && said.contains(words));
        assert!(is_expected, "{settings} with {environment:?}: {code} {said}");
    }
}

#[test]
fn environment_and_files_are_read_as_by_psql() {
    let (servers, home) = (Setup::new(Backend::Postgres).start(), TempDir::new().unwrap());
    servers.cli(0, &[r"CREATE USER app PASSWORD 's3:c\ret'"]);
    let port = servers.addresses()[0].replace("127.0.0.1:", "");
    let list = |url: &str, environment: &[(&str, &str)]| {
        let mut list = Command::new(LOCKCTL);
        list.env_clear().env("HOME", home.path()).envs(environment.iter().copied());
        let (code, said) = outcome(list.args(["list", "--url", &with_defaults(url)]));
        assert!(!said.contains("s3"), "{said}");
        (code, said)
    };
    let (url, by_port) = ("postgres://app@127.0.0.1/postgres", [("PGPORT", &*port)]);
    assert_eq!(list(url, &by_port).0, 77);

    let passwords = home.path().join(".pgpass");
    let line = format!(r"127.0.0.1:{port}:*:app:s3\:c\\ret");
    fs::write(&passwords, format!("\u{feff}# *:*:*:*:old\r\n*:1:*:*:old\r\n{line}\r\n*:*:*:*:old"))
        .unwrap();
    fs::set_permissions(&passwords, Permissions::from_mode(0o644)).unwrap();
    assert!(list(url, &by_port).1.contains("chmod 600"));
    fs::set_permissions(&passwords, Permissions::from_mode(0o600)).unwrap();
    assert_eq!(list(url, &by_port).0, 0);
    assert_eq!(list(&url.replace("0.1", &format!("0.1:{port}")), &[("PGPORT", "1")]).0, 0);

    let services = format!(
        "[other]\r\nport=1\r\n[shop]\r\n# ours\r\nhost=127.0.0.1\r\nport={port}\r\nuser=app\r\n\
         dbname=postgres\r\n[typo]\r\npasword=s3"
    );
    fs::write(home.path().join(".pg_service.conf"), services).unwrap();
    assert_eq!(list("postgres://", &[("PGSERVICE", "shop"), ("PGPORT", "1")]).0, 0);
    assert!(list("postgres://?service=typo", &[]).1.contains("line 10"));
}
