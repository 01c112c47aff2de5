//! The contract under heavy use, on real servers.

use lock_testkit::{Backend, Servers};

lock_testkit::heavy_use!(lock_redis::RedisLock, Servers::start(Backend::Redis).into());

/// The tests in which several masters make a difference.
mod cluster {
    use lock_redis::RedisLock;

    use super::{Backend, Servers};

    lock_testkit::tests!(RedisLock, Servers::start(Backend::RedisCluster).into(), heavy_use::crowds:
        ten_thousand_names_are_kept_at_a_round_trip_of_40_ms
    );
    lock_testkit::tests!(RedisLock, Servers::start(Backend::RedisCluster).into(), heavy_use::late:
        request_that_lands_after_the_ttl_holds_nothing
    );
}
