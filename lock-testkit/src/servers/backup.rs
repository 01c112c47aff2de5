//! Copies of a server's files, for restores and failovers that lose data.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use super::{Servers, Setup};
use crate::output_of;

impl Servers {
    /// Copies the first member's files as a crash would leave them.
    #[doc(hidden)]
    pub fn back_up(&self) {
        self.freeze(0);
        replace(&self.backup(), &self.home(0));
        self.thaw(0);
    }

    /// Kills the first member, and gives it the files of the last backup. As `another` server, it is
    /// then like a replica that is promoted.
    #[doc(hidden)]
    pub fn restore(&self, another: bool) {
        self.kill(0);
        replace(&self.home(0), &self.backup());
        if another {
            self.recipe().make_another(&self.members[0]);
        }
    }

    fn backup(&self) -> PathBuf {
        self.folder.path().join("backup")
    }
}

impl Setup {
    /// Starts a database on the last backup of `original`. With `primary_conninfo` in its
    /// configuration, PostgreSQL is a standby.
    #[doc(hidden)]
    pub fn start_on_backup_of(self, original: &Servers) -> Servers {
        let servers = self.start();
        servers.kill(0);
        let (data, config) = (servers.home(0).join("data"), "postgresql.conf");
        let own_config = fs::read_to_string(data.join(config));
        replace(&data, &original.backup().join("data"));
        if let Ok(own_config) = own_config {
            fs::remove_file(data.join("postmaster.pid")).unwrap();
            fs::write(data.join(config), &own_config).unwrap();
            if own_config.contains("primary_conninfo") {
                fs::write(data.join("standby.signal"), "").unwrap();
            }
        }
        servers.launch(0);
        servers.wait_until_serving();
        servers
    }
}

fn replace(folder: &Path, with: &Path) {
    let _ = fs::remove_dir_all(folder);
    output_of(Command::new("cp").arg("-a").args([with, folder]));
}
