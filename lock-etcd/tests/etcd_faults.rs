//! The contract under faults, on real servers.

lock_testkit::faults!(lock_etcd::EtcdLock, lock_testkit::Backend::Etcd, cluster);
