//! The conformance suite, on a real server.

use lock_testkit::{Backend, Site};

lock_testkit::conformance!(lock_zk::ZkLock, Site::shared(Backend::ZooKeeper));
lock_testkit::services!(lock_zk::ZkLock, Site::shared(Backend::ZooKeeper));
