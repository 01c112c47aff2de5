//! The contract under faults, on real servers.

lock_testkit::faults!(lock_redis::RedisLock, lock_testkit::Backend::Redis);
lock_testkit::service_faults!(
    lock_redis::RedisLock,
    lock_testkit::Site::shared(lock_testkit::Backend::Redis)
);
