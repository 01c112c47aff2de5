//! The conformance suite, on a real server.

use lock_testkit::{Backend, Site};

lock_testkit::conformance!(lock_etcd::EtcdLock, Site::shared(Backend::Etcd));
lock_testkit::services!(lock_etcd::EtcdLock, Site::shared(Backend::Etcd));
