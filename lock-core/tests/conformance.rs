//! The conformance suite, in memory.

lock_testkit::conformance!(in_process lock_core::MemoryLock, lock_testkit::Site::at("memory://"));
lock_testkit::services!(lock_core::MemoryLock, lock_testkit::Site::at("memory://"));
lock_testkit::engine!(lock_core::MemoryLock, lock_testkit::Site::at("memory://"));
