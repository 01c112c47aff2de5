//! Which shards a replica is to have. There is no I/O here.
//!
//! Each replica shows its claims as the metadata of a shared hold:
//! `shards/1 <count> <rank> <id> <claims>`, the last as hex digits with a bit for each shard.

use std::collections::{BTreeMap, BTreeSet};

use crate::api::Status;

const VERSION: &str = "shards/1";

/// A replica, as it shows itself to the others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Member {
    pub(super) count: u32,
    /// Above the rank of everyone that it found when it joined; and a random id. The lower is the senior.
    pub(super) seniority: (u64, u64),
    /// The shards that it holds or waits for.
    pub(super) claims: BTreeSet<u32>,
}

impl Member {
    pub(super) fn to_metadata(&self) -> String {
        let digit = |at: u32| {
            let bits = self.claims.range(at * 4..at * 4 + 4).map(|shard| 1 << (shard % 4)).sum();
            char::from_digit(bits, 16)
        };
        let claims: String = (0..self.count.div_ceil(4)).filter_map(digit).collect();
        let (rank, id) = self.seniority;
        format!("{VERSION} {} {rank} {id} {}", self.count, claims.trim_end_matches('0'))
    }

    fn parse(metadata: &str) -> Option<Self> {
        let [VERSION, count, rank, id, digits, ..] = *Vec::from_iter(metadata.split(' ')) else {
            return None;
        };
        let mut claims = BTreeSet::new();
        for (at, digit) in (0..).zip(digits.chars()) {
            let bits = digit.to_digit(16)?;
            claims.extend((0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| at * 4 + bit));
        }
        let seniority = (rank.parse().ok()?, id.parse().ok()?);
        Some(Self { count: count.parse().ok()?, seniority, claims })
    }

    /// The replicas in `status`, seniors first. One that is changing its claims has two holds for a
    /// moment, and the later counts.
    pub(super) fn all_in(status: &Status) -> Vec<Self> {
        let members = status.holders().iter().filter_map(|holder| Self::parse(holder.metadata()?));
        BTreeMap::from_iter(members.map(|member| (member.seniority, member)))
            .into_values()
            .collect()
    }

    /// What this replica is to claim next. It `holds` some of its claims, and has last seen `members`.
    ///
    /// The seniors get the shards that do not divide evenly. So no share rises when a replica joins, and
    /// none falls when one leaves, and only the shards that must move do.
    pub(super) fn next_claims(
        &self,
        holds: impl Fn(u32) -> bool,
        members: &[Self],
    ) -> BTreeSet<u32> {
        let is_peer =
            |other: &&Self| other.count == self.count && other.seniority != self.seniority;
        let peers: Vec<_> = members.iter().filter(is_peer).collect();
        let seniors = peers.iter().take_while(|peer| peer.seniority < self.seniority);
        let share =
            |rank: usize| (self.count as usize).saturating_sub(rank).div_ceil(peers.len() + 1);
        let own_share = share(seniors.clone().count());

        // If two claim a shard, its lock decides.
        let taken: BTreeSet<u32> = peers.iter().flat_map(|peer| &peer.claims).copied().collect();
        let (held, awaited): (Vec<u32>, Vec<u32>) =
            self.claims.iter().partition(|shard| holds(**shard));
        let awaited = awaited.into_iter().filter(|shard| !taken.contains(shard));

        // Those who lack shards take the free ones in the order of seniority, so that they seldom collide.
        let lacking =
            |(rank, senior): (usize, &&Self)| share(rank).saturating_sub(senior.claims.len());
        let free =
            (0..self.count).filter(|shard| !taken.contains(shard) && !self.claims.contains(shard));
        let free = free.skip(seniors.enumerate().map(lacking).sum());
        held.into_iter().chain(awaited).chain(free).take(own_share).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::system::seeded;

    /// Lets the members decide in turn, until none changes. Returns how many shards got a new owner.
    fn settle(members: &mut [Member]) -> usize {
        let mut moves = 0;
        loop {
            let before = members.to_vec();
            for at in 0..members.len() {
                let claims = members[at].next_claims(|_| true, members);
                moves += claims.difference(&members[at].claims).count();
                members[at].claims = claims;
            }
            if members == before {
                return moves;
            }
        }
    }

    #[test]
    fn claims_are_stored_as_the_manual_says() {
        let member = Member { count: 16, seniority: (2, 77), claims: [0, 3, 9].into() };
        assert_eq!(member.to_metadata(), "shards/1 16 2 77 902");
        for member in [member.clone(), Member { claims: BTreeSet::new(), ..member }] {
            assert_eq!(Member::parse(&member.to_metadata()), Some(member));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, ..seeded() })]

        #[test]
        fn every_shard_has_one_owner_and_only_those_move_that_must(
            count in 1..70_u32,
            changes in prop::collection::vec(prop::option::weighted(0.35, 0..100_usize), 1..25),
        ) {
            let mut members = Vec::<Member>::new();
            for (rank, leaver) in (0..).zip(changes) {
                let least = match leaver {
                    Some(at) if members.len() > 1 => members.remove(at % members.len()).claims.len(),
                    _ => {
                        members.push(Member { count, seniority: (rank, 0), claims: BTreeSet::new() });
                        count as usize / members.len()
                    }
                };
                prop_assert_eq!(settle(&mut members), least);
                let mut all: Vec<u32> = members.iter().flat_map(|member| member.claims.clone()).collect();
                all.sort_unstable();
                prop_assert_eq!(all, Vec::from_iter(0..count));
                let shares = members.iter().map(|member| member.claims.len());
                prop_assert!(shares.clone().max().unwrap() - shares.min().unwrap() <= 1);
            }
        }
    }
}
