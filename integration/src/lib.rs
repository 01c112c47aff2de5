//! Compiles and runs every Rust block of the manual.

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/configuration.md")]
struct Configuration;

#[cfg(doctest)]
#[doc = include_str!("../../docs/leaders-and-shards.md")]
struct LeadersAndShards;

#[cfg(doctest)]
#[doc = include_str!("../../docs/libraries.md")]
struct Libraries;

#[cfg(doctest)]
#[doc = include_str!("../../docs/protect-a-resource.md")]
struct ProtectAResource;

#[cfg(doctest)]
#[doc = include_str!("../../docs/maintainers/api-notes.md")]
struct ApiNotes;

#[cfg(doctest)]
#[doc = include_str!("../../docs/maintainers/tuning.md")]
struct Tuning;

#[cfg(doctest)]
#[doc = include_str!("../../docs/maintainers/writing-a-driver.md")]
struct WritingADriver;
