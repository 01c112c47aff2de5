//! What lock-any tests its drivers with, for anyone who writes another.
//!
//! - [`conformance!`], [`faults!`] and [`heavy_use!`] expand to the test suites.
//! - [`Servers`] starts throw-away servers from the installed programs.
//! - [`Server`] is how the suites get one of any other backend.
//! - [`Proxy`] cuts, freezes and delays a link.
//!
//! ```
//! use lock_testkit::{Backend, Setup};
//!
//! let redis = Setup::new(Backend::Redis).start(); // on a free port, until it is dropped
//! assert_eq!(redis.cli(0, &["PING"]).trim(), "PONG");
//! ```
//!
//! This is test code: whatever goes wrong is a panic that says why.

mod certificates;
mod child;
#[doc(hidden)]
pub mod conformance;
#[doc(hidden)]
pub mod faults;
#[doc(hidden)]
pub mod heavy_use;
mod kit;
mod port;
mod process;
mod proxy;
mod servers;
#[doc(hidden)]
pub mod services;
mod wait;

pub use kit::{Client, Kit, Server, Site};
pub use proxy::Proxy;
pub use servers::{Backend, Servers, Setup};
pub use wait::{eventually, granted, is_renewed, queued, shows, soon, started};

/// For this project's own tests and macros. It may change in any release.
#[doc(hidden)]
pub mod support {
    pub use nix::sys::signal::Signal;

    pub use crate::{
        certificates::Certificates,
        child::serve as serve_as_child,
        kit::with_defaults,
        port::Port,
        process::{Process, output_of},
        servers::Clock,
        wait::window_fills,
    };
}

use support::{Certificates, Port, Process, output_of};

/// Expands to the conformance suite, for a type with an `async fn connect(url: &str)`.
///
/// The second argument makes the [`Site`], once per test. A backend that reaches no other process
/// is marked `in_process`.
///
/// ```no_run
/// lock_testkit::conformance!(in_process lock_core::MemoryLock, lock_testkit::Site::at("memory://"));
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! conformance {
    (in_process $lock:ty, $site:expr) => {
        $crate::tests!($lock, $site, conformance::exclusion:
            clients_of_both_fairnesses_exclude_each_other_with_rising_tokens
            tokens_rise_from_one_client_to_the_next
            release_has_freed_the_name_when_it_returns
            renewed_holder_keeps_others_out_past_its_first_ttl
            distinct_names_never_interfere
            bad_requests_are_refused_with_the_cause
        );
        $crate::tests!($lock, $site, conformance::cancellation:
            acquire_dropped_at_any_point_leaves_nothing
            attempt_on_a_taken_name_is_busy_and_has_withdrawn
            try_lock_never_fails_on_its_own_entry
            close_fails_waiters_and_ends_guards
            guard_outlives_its_runtime_without_a_panic
        );
        $crate::tests!($lock, $site, conformance::order:
            fair_waiters_are_granted_in_order_and_woken_once
            third_keeps_waiting_when_the_second_gives_up
            random_programs_follow_the_model
        );
        $crate::tests!($lock, $site, conformance::kinds:
            readers_hold_together_and_queue_behind_a_writer
            any_permit_holders_release_admits_the_next
        );
        $crate::tests!($lock, $site, conformance::admin:
            inspect_and_list_show_who_holds
            force_release_needs_the_holders_token
            forced_release_frees_the_name_once_the_holder_lets_go
            force_release_spares_the_next_fair_holder_of_the_same_client
            releases_made_together_each_get_their_own_answer
        );
    };
    ($lock:ty, $site:expr) => {
        $crate::conformance!(in_process $lock, $site);
        $crate::tests!($lock, $site, conformance::exclusion: processes_lose_no_update);
        $crate::child!($lock);
    };
}

/// Expands to the tests of what the engine does alike on every driver that has kept holds.
#[doc(hidden)]
#[macro_export]
macro_rules! engine {
    ($lock:ty, $site:expr) => {
        $crate::tests!($lock, $site, conformance::exclusion:
            tasks_on_one_client_exclude_each_other
            four_thousand_tasks_share_one_client
            holder_that_blocks_in_place_keeps_its_lock
        );
        $crate::tests!($lock, $site, conformance::cancellation:
            waiter_dropped_as_it_is_granted_passes_the_lock_on
            one_of_many_try_locks_wins
            requests_past_max_waiters_are_overloaded
        );
        $crate::tests!($lock, $site, conformance::order:
            crowd_on_one_client_keeps_its_order
            later_request_never_rides_on_an_earlier_entry
            request_that_follows_a_dropped_guard_waits_only_for_others
            unfair_requests_starve_nobody
            more_random_programs_follow_the_model
        );
        $crate::tests!($lock, $site, conformance::kinds:
            owner_reenters_through_a_library
            owner_cannot_upgrade
            tasks_of_one_owner_enter_together
            lock_all_in_opposite_orders_finishes
            lock_all_that_is_dropped_holds_nothing
        );
        $crate::tests!($lock, $site, conformance::admin:
            inspections_that_nobody_polls_hold_up_nothing
            evicted_holder_hands_nothing_on
        );
        $crate::tests!($lock, $site, services::watch:
            slow_watcher_ends_on_the_latest_and_then_on_closed
            candidates_lead_in_order_and_observers_see_them
            acquire_all_takes_every_mode_or_nothing
        );
    };
}

/// Expands to the tests of one server under faults.
///
/// A backend that is no [`Backend`] gives an expression that starts a [`Server`], once per test. Its
/// `connect` must take the settings `namespace`, `ttl` and `request_timeout`, and its server must
/// grant a TTL of 2 s. Only this suite takes the server away, so only it can tell whether a driver's
/// renewals prove anything. It needs a module of its own, and the program `faketime`.
///
/// ```no_run
/// # use lock_core::MemoryLock as MyLock;
/// # #[derive(Debug)]
/// # struct MyServer;
/// # impl MyServer { fn start() -> Self { Self } }
/// impl lock_testkit::Server for MyServer {
///     fn url(&self) -> String {
///         "my://127.0.0.1:4000".to_owned()
///     }
///     fn kill(&self) { /* ends its process */ }
///     fn launch(&self) { /* starts it again */ }
/// }
///
/// lock_testkit::faults!(MyLock, server: MyServer::start());
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! faults {
    ($lock:ty, server: $server:expr) => {
        $crate::faults_on!($lock, $crate::Site::on($server), $crate::Site::on($server));
    };
    ($lock:ty, $backend:expr) => {
        $crate::faults_on!(
            $lock,
            $crate::Site::shared($backend),
            $crate::Servers::start($backend).into()
        );
    };
}

/// Tests may share `$site`. They may kill the server of `$own_site`.
#[doc(hidden)]
#[macro_export]
macro_rules! faults_on {
    ($lock:ty, $site:expr, $own_site:expr) => {
        $crate::tests!($lock, $site, faults::link:
            black_holed_holder_loses_before_the_next_grant
            holder_that_hears_nothing_lets_go
            far_client_is_not_starved_by_short_lived_near_ones
            guard_does_not_outlive_a_ttl_without_an_answer
            waiter_whose_session_expired_is_never_granted
            outage_costs_neither_lock_nor_position
            join_whose_reply_is_lost_makes_one_entry
            join_that_lands_after_its_withdrawal_is_removed
            release_whose_reply_is_lost_succeeds
            timeout_without_a_server_is_unavailable_and_leaves_nothing
            absent_or_silent_server_fails_connect
            idle_waiters_cost_only_renewals
        );
        $crate::tests!($lock, $site, faults::crash:
            killed_holders_and_waiters_let_go_and_harm_nobody
            wall_clock_has_no_effect
        );
        $crate::tests!($lock, $own_site, faults::crash:
            client_outlives_a_server_restart
        );
        $crate::child!($lock);
    };
}

/// Expands to the tests of `watch`, kept holds and the recipes, for a driver that can
/// keep. The arguments are those of [`conformance!`], and `in_process` is not needed.
#[macro_export]
macro_rules! services {
    ($lock:ty, $site:expr) => {
        $crate::tests!($lock, $site, services::watch:
            watcher_sees_each_change_of_holder_and_joins_no_queue
        );
        $crate::tests!($lock, $site, services::keep:
            kept_hold_outlives_its_client_in_every_mode
            kept_hold_frees_itself_in_every_mode_and_never_early
            kept_permit_counts_once_and_a_kept_reader_admits_readers
            holder_that_works_past_its_keep_holds_on_and_releases_as_usual
            extend_takes_a_kept_hold_and_nothing_else
            extend_lengthens_a_keep_and_never_shortens_it
            force_release_ends_a_kept_hold_with_or_without_its_holder
            request_that_returns_no_guard_keeps_nothing
            absurd_keep_is_refused
        );
        $crate::tests!($lock, $site, services::recipes:
            status_shows_keeps_and_waiters
            one_of_many_callers_runs_a_key_and_the_rest_learn_how_it_ended
            each_scheduled_time_runs_on_one_replica
            shards_spread_over_those_who_are_there
        );
    };
}

/// Expands to the tests of what [`services!`] tests, under faults. It goes in the same module as
/// [`faults!`], and takes a [`Site`] with one host.
#[macro_export]
macro_rules! service_faults {
    ($lock:ty, $site:expr) => {
        $crate::tests!($lock, $site, services::faults:
            kept_hold_outlives_a_killed_process_whatever_its_clock
            keep_whose_reply_is_lost_is_withdrawn_with_its_request
            keep_that_is_sent_again_counts_from_the_grant
            watcher_sees_a_silent_death_and_what_an_outage_hid
            watcher_that_is_dropped_costs_nothing_more
            balancer_that_ends_or_forgets_connections_costs_neither_lock_nor_position
        );
    };
}

/// Expands to the tests of crowds, late requests and runtimes that stand still. They ask more of a
/// driver than the other suites do, and need a module of their own.
///
/// The second argument makes the [`Site`], once per test. The tests count a server's work, so each
/// needs servers that nothing else uses, as from `Servers::start(Backend::Redis).into()`.
///
/// A backend on a `Store` is marked `store`. It has one record for a whole queue and may poll, so it
/// gets a test of a hundred clients in place of those that count what each waiter costs.
#[macro_export]
macro_rules! heavy_use {
    (store $lock:ty, $site:expr) => {
        $crate::tests!($lock, $site, heavy_use::crowds:
            ten_thousand_names_are_renewed_in_few_round_trips
            hundred_clients_and_a_far_one_take_turns
        );
        $crate::tests!($lock, $site, heavy_use::late:
            request_that_lands_after_the_ttl_holds_nothing
            request_that_lands_just_after_the_loss_holds_nothing
        );
    };
    ($lock:ty, $site:expr) => {
        $crate::tests!($lock, $site, heavy_use::crowds:
            crowded_semaphore_costs_a_bystander_nothing
            burst_of_readers_costs_little_for_each
            readers_that_come_one_by_one_cost_little_for_each
            ten_thousand_names_are_renewed_in_few_round_trips
            long_queue_keeps_its_order_when_many_give_up
            release_reaches_few_of_the_clients_that_wait_for_a_lock
            release_reaches_few_of_the_clients_that_wait_for_a_permit
        );
        $crate::tests!($lock, $site, heavy_use::late:
            request_that_lands_after_the_ttl_holds_nothing
            request_that_lands_just_after_the_loss_holds_nothing
        );
        $crate::tests!($lock, $site, faults::crash: stopped_holder_knows_at_once_when_continued);
        $crate::tests!($lock, $site, heavy_use::runtimes:
            loss_is_told_on_another_runtime_while_the_clients_stands_still
            loss_is_told_without_a_runtime_while_the_clients_stands_still
            client_on_its_own_thread_keeps_its_lock_while_the_runtime_stands_still
        );
        $crate::child!($lock);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! tests {
    ($lock:ty, $site:expr, $suite:ident::$module:ident: $($test:ident)*) => {$(
        #[test]
        fn $test() {
            $crate::Kit::new($site, |url| async move { <$lock>::connect(&url).await })
                .with_child_in(module_path!())
                .run($crate::$suite::$module::$test);
        }
    )*};
}

#[doc(hidden)]
#[macro_export]
macro_rules! child {
    ($lock:ty) => {
        #[test]
        #[ignore = "the other tests run this as a process of its own"]
        fn child() {
            $crate::support::serve_as_child(|url| async move { <$lock>::connect(&url).await });
        }
    };
}
