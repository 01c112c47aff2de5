//! TLS and mutual TLS on all three servers, in one program.

use std::sync::Arc;

use lock_any::{DistributedLockExt, ErrorKind};
use lock_testkit::{Backend, Setup, support::Certificates};

use crate::common::connect;

async fn only_the_right_certificates_connect(backend: Backend) {
    let (ours, theirs) = (Arc::new(Certificates::generate()), Certificates::generate());
    // As a Windows editor saves it.
    let saved = std::fs::read_to_string(ours.file("ca.crt")).unwrap().replace('\n', "\r\n");
    std::fs::write(ours.file("windows.crt"), format!("\u{feff}{saved}")).unwrap();
    let ca = |from: &Certificates| format!("ca={}", from.file("ca.crt").display());
    let identity = |from: &Certificates| {
        format!(
            "cert={}&key={}",
            from.file("client.crt").display(),
            from.file("client.key").display()
        )
    };
    for mutual in [false, true] {
        let servers = Setup::new(backend).tls(ours.clone(), mutual).start();
        let (url, own) = (servers.tls_url(), if mutual { identity(&ours) } else { String::new() });
        let right = format!("{url}?{}&{own}", ca(&ours));
        let (one, other) = (
            connect(&right).await.unwrap(),
            connect(&right.replace("ca.crt", "windows.crt")).await.unwrap(),
        );
        let guard = one.lock("a").await.unwrap();
        let (next, released) = tokio::join!(other.lock("a"), guard.release());
        released.and(next.unwrap().release().await).unwrap();

        let mut wrong = vec![
            format!("{url}?{}&{own}", ca(&theirs)),
            right.replace("127.0.0.1", "localhost"),
            format!("{url}?"),
        ];
        if mutual {
            wrong.extend([
                format!("{url}?{}", ca(&ours)),
                format!("{url}?{}&{}", ca(&ours), identity(&theirs)),
            ]);
        }
        for (index, url) in wrong.into_iter().enumerate() {
            // Some servers leave a client without TLS or a certificate waiting.
            let limit = if index > 1 { "&request_timeout=2s" } else { "" };
            let error = connect(&format!("{url}{limit}")).await.unwrap_err();
            assert!(index > 1 || error.to_string().contains("certificate"), "{error}");
        }
        for file in ["missing.crt", "client.key"] {
            let error =
                connect(&format!("{url}?ca={}", ours.file(file).display())).await.unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains(file),
                "{error}"
            );
        }
    }
}

/// The servers have, or announce, addresses that their certificate does not name.
async fn server_name_or_no_verification_connects(setup: Setup) {
    let certificates = Arc::new(Certificates::generate_for("locks.test"));
    let servers = setup.tls(certificates.clone(), false).start();
    let (url, ca) = (servers.tls_url(), certificates.file("ca.crt").display().to_string());
    for settings in [format!("ca={ca}&server_name=locks.test"), "ssl_cert_reqs=none".to_owned()] {
        let client = connect(&format!("{url}?{settings}")).await.unwrap();
        for guard in client.lock_all(&["a", "b", "c", "d"]).await.unwrap() {
            guard.release().await.unwrap();
        }
        let is_warned = client.warnings().concat().contains("pose as the server");
        assert_eq!(is_warned, settings == "ssl_cert_reqs=none");
    }
    for settings in [format!("ca={ca}"), format!("ca={ca}&server_name=other.test")] {
        let error = connect(&format!("{url}?{settings}")).await.unwrap_err();
        assert!(error.to_string().contains("certificate"), "{error}");
    }
}

#[tokio::test]
async fn certificate_for_another_name() {
    for backend in [Backend::Redis, Backend::RedisSentinel, Backend::RedisCluster, Backend::Etcd] {
        server_name_or_no_verification_connects(Setup::new(backend)).await;
    }
}

#[tokio::test]
async fn zookeeper() {
    only_the_right_certificates_connect(Backend::ZooKeeper).await;
}

#[tokio::test]
async fn redis() {
    only_the_right_certificates_connect(Backend::Redis).await;
}

#[tokio::test]
async fn etcd() {
    only_the_right_certificates_connect(Backend::Etcd).await;
}
