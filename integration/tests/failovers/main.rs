//! Servers that lose data, or whose leader, master or slot moves. Each test causes that itself.

#[path = "../common/mod.rs"]
mod common;

mod data_loss;
mod etcd;
mod redis;
mod redis_data_loss;
mod redis_recovery;
mod redis_setups;
mod redis_topologies;
mod sql_data_loss;
mod zookeeper;

/// The tests of every server that has a quorum.
macro_rules! quorum {
    ($setup:expr) => {
        fn three_members() -> lock_testkit::Site {
            $setup.members(3).start().into()
        }

        lock_testkit::tests!(crate::common::Any, three_members(), faults::cluster:
            holders_survive_the_leaders_death
            holders_survive_a_frozen_leader
            nothing_is_granted_without_a_quorum
        );

        mod followers {
            mod long {
                lock_testkit::tests!(crate::common::Any, super::super::three_members(), faults::cluster:
                    holders_survive_a_followers_death
                    holders_survive_a_frozen_follower
                );
            }
        }
    };
}

use quorum;
