//! The contract under faults, on real servers.

lock_testkit::faults!(lock_redis::RedisLock, lock_testkit::Backend::Redis);
