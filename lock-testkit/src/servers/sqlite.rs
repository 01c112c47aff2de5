use std::process::Command;

use super::{Member, Recipe, Servers};

pub(super) struct Sqlite;

impl Recipe for Sqlite {
    fn command(&self, _: &Servers, _: usize) -> Command {
        unreachable!("SQLite has no members")
    }

    fn url(&self, servers: &Servers, _: &[String]) -> String {
        format!("sqlite://{}", servers.folder.path().join("locks.db").display())
    }

    fn is_leader(&self, _: &Member) -> Option<bool> {
        None
    }
}
