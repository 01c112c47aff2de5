//! What a build without a driver does with its URLs.

#![cfg(not(feature = "etcd"))]

use lock_any::ErrorKind;

#[tokio::test]
async fn missing_driver_names_its_feature_but_a_bad_url_comes_first() {
    let error = lock_any::connect("etcd://127.0.0.1").await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("`etcd`"));
    assert_eq!(
        lock_any::connect("etcd://127.0.0.1?ttl=1").await.unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}
