//! The contract under faults, on real servers.

lock_testkit::faults!(lock_zk::ZkLock, lock_testkit::Backend::ZooKeeper, cluster);
