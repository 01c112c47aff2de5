//! The contract under faults, on real servers.

lock_testkit::faults!(lock_zk::ZkLock, lock_testkit::Backend::ZooKeeper, cluster);
lock_testkit::service_faults!(
    lock_zk::ZkLock,
    lock_testkit::Site::shared(lock_testkit::Backend::ZooKeeper)
);
