//! Compiles and runs every Rust block of the manual.

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/protect-a-resource.md")]
struct ProtectAResource;

#[cfg(doctest)]
#[doc = include_str!("../../docs/run-a-job-once.md")]
struct RunAJobOnce;

#[cfg(doctest)]
#[doc = include_str!("../../docs/leader-election.md")]
struct LeaderElection;

#[cfg(doctest)]
#[doc = include_str!("../../docs/shards.md")]
struct Shards;

#[cfg(doctest)]
#[doc = include_str!("../../docs/limit-concurrency.md")]
struct LimitConcurrency;

#[cfg(doctest)]
#[doc = include_str!("../../docs/libraries.md")]
struct Libraries;

#[cfg(doctest)]
#[doc = include_str!("../../docs/errors.md")]
struct Errors;

#[cfg(doctest)]
#[doc = include_str!("../../docs/configuration.md")]
struct Configuration;

#[cfg(doctest)]
#[doc = include_str!("../../docs/writing-a-driver.md")]
struct WritingADriver;
