//! What lock-any tests its drivers with, for anyone who writes another.
//!
//! - [`conformance!`] and [`faults!`] expand to the test suites.
//! - [`Servers`] starts throw-away servers from the installed programs.
//! - [`Proxy`] cuts, freezes and delays a link.
//!
//! This is test code: whatever goes wrong is a panic that says why.

mod certificates;
mod child;
#[doc(hidden)]
pub mod conformance;
#[doc(hidden)]
pub mod faults;
mod kit;
mod port;
mod process;
mod proxy;
mod servers;
mod wait;

pub use kit::{Client, Kit, Site};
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
        port::Port,
        process::{Process, output_of},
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
            tasks_on_one_client_exclude_each_other
            clients_of_both_fairnesses_exclude_each_other_with_rising_tokens
            four_thousand_tasks_share_one_client
            tokens_rise_from_one_client_to_the_next
            holder_and_waiter_outlive_several_ttls
            holder_that_blocks_in_place_keeps_its_lock
            distinct_names_never_interfere
            bad_requests_are_refused_with_the_cause
        );
        $crate::tests!($lock, $site, conformance::cancellation:
            acquire_dropped_at_any_point_leaves_nothing
            waiter_dropped_as_it_is_granted_passes_the_lock_on
            timeout_is_busy_and_has_withdrawn
            try_lock_never_fails_on_its_own_entry
            one_of_many_try_locks_wins
            close_fails_waiters_and_ends_guards
            guard_outlives_its_runtime_without_a_panic
            requests_past_max_waiters_are_overloaded
        );
        $crate::tests!($lock, $site, conformance::order:
            fair_waiters_are_granted_in_order_and_woken_once
            crowd_on_one_client_keeps_its_order
            later_request_never_rides_on_an_earlier_entry
            third_keeps_waiting_when_the_second_gives_up
            unfair_requests_starve_nobody
            random_programs_follow_the_model
        );
        $crate::tests!($lock, $site, conformance::kinds:
            readers_hold_together_and_queue_behind_a_writer
            any_permit_holders_release_admits_the_next
            owner_reenters_through_a_library
            owner_cannot_upgrade
            tasks_of_one_owner_enter_together
            lock_all_in_opposite_orders_finishes
            lock_all_that_is_dropped_holds_nothing
            max_hold_frees_a_hung_holder
        );
        $crate::tests!($lock, $site, conformance::admin:
            inspect_and_list_show_who_holds
            inspections_that_nobody_polls_hold_up_nothing
            force_release_needs_the_holders_token
            force_release_spares_the_next_fair_holder_of_the_same_client
            evicted_holder_hands_nothing_on
            releases_made_together_each_get_their_own_answer
        );
    };
    ($lock:ty, $site:expr) => {
        $crate::conformance!(in_process $lock, $site);
        $crate::tests!($lock, $site, conformance::exclusion: processes_lose_no_update);
        $crate::child!($lock);
    };
}

/// Expands to the tests of one server under faults. With `cluster`, also to those of three members.
#[macro_export]
macro_rules! faults {
    ($lock:ty, $backend:expr) => {
        $crate::tests!($lock, $crate::Site::shared($backend), faults::link:
            black_holed_holder_loses_before_the_next_grant
            waiter_whose_session_expired_is_never_granted
            short_outage_costs_neither_lock_nor_place
            join_whose_reply_is_lost_makes_one_entry
            join_that_lands_after_its_withdrawal_is_removed
            release_whose_reply_is_lost_succeeds
            unanswered_release_goes_on_in_the_background
            timeout_without_a_server_is_unavailable
            absent_or_silent_server_fails_connect
            idle_waiters_cost_only_renewals
        );
        $crate::tests!($lock, $crate::Site::shared($backend), faults::crash:
            stopped_holder_knows_at_once_when_continued
            clients_that_die_together_cost_one_ttl
            dead_reader_and_permit_holder_harm_nobody
            wall_clock_has_no_effect
        );
        $crate::tests!($lock, $crate::Servers::start($backend).into(), faults::crash:
            client_outlives_a_server_restart
        );
        $crate::child!($lock);
    };
    ($lock:ty, $backend:expr, cluster) => {
        $crate::faults!($lock, $backend);
        $crate::tests!($lock, $crate::Setup::new($backend).members(3).start().into(), faults::cluster:
            cluster_survives_any_one_member_and_waits_for_a_quorum
        );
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
