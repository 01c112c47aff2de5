//! Clocks that a test can move, for the processes that it starts.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
    process::Command,
    time::Duration,
};

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::output_of;

/// Shifts the time of every process that it has been [given to](Self::give_to). It needs a C compiler.
#[derive(Debug)]
pub struct Clock {
    folder: TempDir,
    file: File,
    /// The milliseconds by which the wall clock and `CLOCK_BOOTTIME` are ahead.
    offsets: Mutex<[i64; 2]>,
}

impl Clock {
    /// A clock whose wall time is this far behind. Its files are in a folder of `parent`.
    pub fn behind_by(time: Duration, parent: &Path) -> Self {
        let folder = TempDir::with_prefix_in("clock-", parent).unwrap();
        // PostgreSQL runs as another user.
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        fs::write(folder.path().join("clock.c"), include_str!("clock.c")).unwrap();
        let compile = ["-shared", "-fPIC", "clock.c", "-o", "clock.so"];
        output_of(Command::new("cc").args(compile).current_dir(&folder));
        let file = File::create(folder.path().join("offsets")).unwrap();
        let clock = Self { folder, file, offsets: Mutex::default() };
        clock.add([-millis(time), 0]);
        clock
    }

    /// Has `command` run on this clock.
    pub fn give_to(&self, command: &mut Command) {
        let [library, offsets] = ["clock.so", "offsets"].map(|name| self.folder.path().join(name));
        command.env("LD_PRELOAD", library).env("LOCK_TEST_CLOCK", offsets);
    }

    /// Steps the wall clock forward.
    pub fn step(&self, time: Duration) {
        self.add([millis(time), 0]);
    }

    /// Has it look as if the host had just been suspended for this long.
    pub fn suspend(&self, time: Duration) {
        self.add([millis(time); 2]);
    }

    fn add(&self, [wall, boot]: [i64; 2]) {
        let offsets = &mut *self.offsets.lock();
        *offsets = [offsets[0] + wall, offsets[1] + boot];
        self.file.write_all_at(offsets.map(i64::to_ne_bytes).as_flattened(), 0).unwrap();
    }
}

fn millis(time: Duration) -> i64 {
    time.as_millis().try_into().unwrap()
}
