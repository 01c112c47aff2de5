//! The conformance suite, on a real server.

use lock_testkit::{Backend, Site};

lock_testkit::conformance!(lock_redis::RedisLock, Site::shared(Backend::Redis));
lock_testkit::services!(lock_redis::RedisLock, Site::shared(Backend::Redis));

mod cluster {
    use super::{Backend, Site};

    lock_testkit::conformance!(lock_redis::RedisLock, Site::shared(Backend::RedisCluster));
    lock_testkit::services!(lock_redis::RedisLock, Site::shared(Backend::RedisCluster));
}
