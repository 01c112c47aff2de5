use proptest::test_runner::{Config, RngSeed};

/// Makes a property test quick, and the same in every run.
pub(crate) fn seeded() -> Config {
    Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
