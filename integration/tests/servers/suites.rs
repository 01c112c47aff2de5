//! The testkit's suites on each backend.

use lock_testkit::{Backend, Servers, Site};

use crate::common::Any;

/// Servers of its own, for a test with many clients.
fn crowded(backend: Backend) -> Site {
    Servers::start(backend).into()
}

/// The driver's protocol, while the server answers.
macro_rules! contract {
    ($backend:ident) => {
        lock_testkit::conformance!(Any, Site::shared(Backend::$backend));
        lock_testkit::services!(Any, Site::shared(Backend::$backend));
    };
}

macro_rules! faults {
    ($backend:ident) => {
        mod faults {
            use super::*;

            lock_testkit::faults!(Any, Backend::$backend);
            lock_testkit::service_faults!(Any, Site::shared(Backend::$backend));
        }
    };
}

/// What the engine does alike on every server, what takes several TTLs, and the tests that follow.
macro_rules! long {
    ($backend:ident $(, $($more:tt)*)?) => {
        mod long {
            use super::*;

            lock_testkit::engine!(Any, Site::shared(Backend::$backend));
            lock_testkit::tests!(Any, crowded(Backend::$backend), services::recipes:
                thousand_shards_spread_over_fifty_replicas
            );
            $($($more)*)?

            mod expiry {
                use super::*;

                lock_testkit::tests!(Any, Site::shared(Backend::$backend), conformance::exclusion:
                    holder_and_waiter_outlive_two_ttls
                );
                lock_testkit::tests!(Any, Site::shared(Backend::$backend), faults::crash:
                    clients_that_die_together_expire_together
                );
                lock_testkit::child!(Any);
            }
        }
    };
}

mod redis {
    use super::*;

    contract!(Redis);
    faults!(Redis);
    long!(Redis, lock_testkit::heavy_use!(Any, Servers::start(Backend::Redis).into()););

    // These are the same on every server, but cannot be had in memory.
    lock_testkit::tests!(Any, Site::shared(Backend::Redis), faults::crash:
        stopped_holder_knows_at_once_when_continued
    );
    lock_testkit::tests!(Any, Site::shared(Backend::Redis), heavy_use::runtimes:
        loss_is_told_on_another_runtime_while_the_clients_stands_still
        loss_is_told_without_a_runtime_while_the_clients_stands_still
        client_on_its_own_thread_keeps_its_lock_while_the_runtime_stands_still
    );
}

mod redis_cluster {
    use super::*;

    contract!(RedisCluster);
    long!(
        RedisCluster,
        lock_testkit::tests!(Any, Site::shared(Backend::RedisCluster), heavy_use::crowds:
            ten_thousand_names_are_renewed_in_few_round_trips
        );
        lock_testkit::tests!(Any, Site::shared(Backend::RedisCluster), heavy_use::late:
            request_that_lands_after_the_ttl_holds_nothing
        );
    );
}

mod zookeeper {
    use super::*;

    contract!(ZooKeeper);
    faults!(ZooKeeper);
    long!(ZooKeeper, lock_testkit::heavy_use!(Any, Site::shared(Backend::ZooKeeper)););
}

mod etcd {
    use super::*;

    contract!(Etcd);
    faults!(Etcd);
    long!(Etcd, lock_testkit::heavy_use!(Any, Site::shared(Backend::Etcd)););
}

mod postgres {
    use super::*;

    contract!(Postgres);
    faults!(Postgres);
    long!(Postgres, lock_testkit::heavy_use!(store Any, Site::shared(Backend::Postgres)););
}

mod pgbouncer {
    use super::*;

    contract!(PgBouncer);
    long!(
        PgBouncer,
        faults!(PgBouncer);
        lock_testkit::heavy_use!(store Any, Site::shared(Backend::PgBouncer));
    );
}

mod mysql {
    use super::*;

    contract!(MySql);
    faults!(MySql);
    long!(MySql, lock_testkit::heavy_use!(store Any, Site::shared(Backend::MySql)););
}

mod sqlite {
    use super::*;

    contract!(Sqlite);
    long!(Sqlite);

    // The faults that need no link.
    lock_testkit::tests!(Any, Site::shared(Backend::Sqlite), faults::crash:
        killed_holders_and_waiters_let_go_and_harm_nobody
        wall_clock_has_no_effect
    );
    lock_testkit::tests!(Any, Site::shared(Backend::Sqlite), services::faults:
        kept_hold_outlives_a_killed_process_whatever_its_clock
    );
}

mod kubernetes {
    use super::*;

    contract!(Kubernetes);
    faults!(Kubernetes);
    long!(Kubernetes);
}

/// A client with two URLs.
mod both {
    use lock_any::{Client, Result};
    use lock_testkit::support::with_defaults;

    use super::*;

    struct OnTwo;

    impl OnTwo {
        async fn connect(new: &str) -> Result<Client> {
            let (_, settings) = new.split_once('?').unwrap();
            lock_any::connect(&format!("memory://?{settings} {}", with_defaults(new))).await
        }
    }

    lock_testkit::tests!(OnTwo, Site::shared(Backend::Redis), services::recipes:
        status_shows_keeps_and_waiters
        one_of_many_callers_runs_a_key_and_the_rest_learn_how_it_ended
        each_scheduled_time_runs_on_one_replica
        shards_spread_over_those_who_are_there
    );
}
