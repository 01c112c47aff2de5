//! The contract under heavy use, on real servers.

use lock_testkit::{Backend, Servers};

lock_testkit::heavy_use!(lock_etcd::EtcdLock, Servers::start(Backend::Etcd).into());
