//! The contract under faults, on real servers.

lock_testkit::faults!(lock_etcd::EtcdLock, lock_testkit::Backend::Etcd, cluster);
lock_testkit::service_faults!(
    lock_etcd::EtcdLock,
    lock_testkit::Site::shared(lock_testkit::Backend::Etcd)
);
