//! The children of a name's container, as a queue. There is no I/O here.

use lock_core::{
    Mode,
    driver::{EntryId, util::label},
};

const KEPT: &str = "-kept";

/// What an entry's node is called, up to its number.
pub(crate) fn node_prefix(id: EntryId, mode: Mode) -> String {
    format!("{}-lock-", label::of(id, mode))
}

pub(crate) fn own_node(id: EntryId, mode: Mode, number: u64) -> String {
    format!("{}{number:010}", node_prefix(id, mode))
}

/// The node that keeps an entry past its session. It has the entry's number, and so its position.
pub(crate) fn keep_node(id: EntryId, mode: Mode, number: u64) -> String {
    format!("{}{KEPT}-lock-{number:010}", label::of(id, mode))
}

/// One entry of a queue. It has a node of its session, one that keeps it, or both.
#[derive(Clone)]
pub(crate) struct Child {
    pub(crate) number: u64,
    pub(crate) id: Option<EntryId>,
    pub(crate) mode: Mode,
    pub(crate) node: Option<String>,
    pub(crate) keep: Option<String>,
}

impl Child {
    /// Any numbered node is in the queue, whoever made it.
    pub(crate) fn parse(node: String) -> Option<Self> {
        let (start, digits) = node.split_at_checked(node.len().checked_sub(10)?)?;
        let number = digits.parse().ok().filter(|_| digits.bytes().all(|b| b.is_ascii_digit()))?;
        let label = start.strip_suffix("-lock-").unwrap_or_default();
        let (id, mode) = label::parse(label.strip_suffix(KEPT).unwrap_or(label));
        let (node, keep) = if id.is_some() && label.ends_with(KEPT) {
            (None, Some(node))
        } else {
            (Some(node), None)
        };
        Some(Self { number, id, mode, node, keep })
    }
}

#[derive(Default)]
pub(crate) struct Listing {
    /// The czxid of the container, which tells it from an earlier one of the same name.
    pub(crate) container: i64,
    pub(crate) children: Vec<Child>,
    pub(crate) modes: Vec<Mode>,
}

impl Listing {
    /// The server lists `nodes` in no order.
    pub(crate) fn new(container: i64, nodes: Vec<String>) -> Self {
        let mut children: Vec<_> = nodes.into_iter().filter_map(Child::parse).collect();
        children
            .sort_unstable_by_key(|child| (child.number, child.id.is_some(), child.keep.is_some()));
        children.dedup_by(|keep, entry| {
            let is_pair = keep.keep.is_some() && (keep.number, keep.id) == (entry.number, entry.id);
            if is_pair {
                entry.keep = keep.keep.take();
            }
            is_pair
        });
        Self::of(container, children)
    }

    /// `children` must be in order.
    pub(crate) fn of(container: i64, children: Vec<Child>) -> Self {
        let modes = children.iter().map(|child| child.mode).collect();
        Self { container, children, modes }
    }

    /// Where the entry is, if its own node exists.
    pub(crate) fn index_of(&self, id: EntryId, number: u64) -> Option<usize> {
        let first = self.children.partition_point(|child| child.number < number);
        let mut same_number =
            self.children[first..].iter().take_while(|child| child.number == number);
        Some(first + same_number.position(|child| child.id == Some(id) && child.node.is_some())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_numbered_children_are_exclusive_and_the_rest_are_ignored() {
        let nodes = [
            "00000000000000ab-p3-lock-0000000007",
            "_c_5e0c-lock-0000000002",
            "readme",
            "é123456789",
            "x-+000000001",
            "00000000000000ac-s-lock-0000000004",
            "a1__lock__0000000004",
            "00000000000000ab-p3-kept-lock-0000000007",
        ];
        let listing = Listing::new(0, nodes.map(String::from).into());
        let queue: Vec<_> =
            listing.children.iter().map(|child| (child.number, child.mode)).collect();
        let (exclusive, permit) = (Mode::Exclusive, Mode::Permit { limit: 3 });
        assert_eq!(queue, [(2, exclusive), (4, exclusive), (4, Mode::Shared), (7, permit)]);
    }
}
