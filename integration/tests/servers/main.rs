//! Each driver on its real server. The tests that need no server of their own share one of each kind.

#[path = "../common/mod.rs"]
mod common;

mod blocking;
mod etcd;
mod exit;
mod forks;
mod kubernetes;
mod redis;
mod services;
mod sql;
mod store_example;
mod stored_data;
mod suites;
mod tls;
mod zookeeper;

use lock_testkit::{Backend, Kit, Site};

/// A kit on the servers that all tests share.
fn shared(backend: Backend) -> Kit {
    common::kit_at(Site::shared_servers(backend))
}
