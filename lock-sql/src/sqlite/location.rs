//! Refuses a file that other processes would not see as the same database, with the same clock.
//!
//! SQLite finds a database's log and its shared memory by the file's path. So two paths to one file
//! are two databases, unless the paths differ only by symbolic links.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Component, Path},
};

use lock_core::{Error, Result};

use super::error::of_io;

/// File systems that several hosts share. So may any of FUSE's that is not known to be local.
const NETWORK: &[&str] = &[
    "afs", "beegfs", "ceph", "cifs", "fuse", "gfs2", "gpfs", "lustre", "nfs", "nfs4", "ocfs2",
    "smb3",
];
const LOCAL_FUSE: &[&str] = &["bindfs", "encfs", "fuse-overlayfs", "gocryptfs", "mergerfs", "shfs"];
/// How a virtual machine sees its host's folders. As its root, such a folder is the machine's own.
const FROM_HOST: &[&str] = &["9p", "fakeowner", "prl_fs", "vboxsf", "virtiofs", "vmhgfs"];

/// `sqlite://tmp/locks.db` is relative, and would be another file in each working directory.
pub(super) fn refuse_missing_slash(typed: &Path, absolute: &Path) -> Result<()> {
    let folder = typed.parent().unwrap_or(typed);
    let is_bare = matches!(folder.components().next(), Some(Component::Normal(_)));
    let root = Path::new("/");
    if is_bare && root.join(folder).is_dir() && root.join(typed) != absolute {
        let typed = typed.display();
        return Err(Error::invalid(format!(
            "the path is relative, but looks absolute; write sqlite://./{typed} for this file, or \
             sqlite:///{typed} for the other"
        )));
    }
    Ok(())
}

/// The file must exist.
pub(super) fn check(path: &Path) -> Result<()> {
    let read = |file| fs::read(file).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    // A kernel without time namespaces has no such file.
    check_clock(&read("/proc/self/timens_offsets").unwrap_or_default())?;
    if fs::metadata(path).is_ok_and(|file| file.nlink() > 1) {
        return Err(Error::invalid(
            "the file has several hard links, and each would be a database of its own; remove the \
             others, or make them symbolic links",
        ));
    }
    let real = path.canonicalize().map_err(|error| of_io("cannot find the file", error))?;
    let mounts = read("/proc/self/mountinfo");
    check_mount(&real, &mounts.map_err(|error| of_io("cannot read the mount table", error))?)
}

fn check_clock(offsets: &str) -> Result<()> {
    let monotonic = offsets.lines().find_map(|line| line.strip_prefix("monotonic"));
    if monotonic.is_some_and(|offset| offset.split_whitespace().any(|number| number != "0")) {
        return Err(Error::invalid(
            "this process is in a time namespace, so it would disagree with others on when a lock \
             expires; run it without a clock offset, or use a database server",
        ));
    }
    Ok(())
}

/// `mounts` is as in `/proc/self/mountinfo`, and `real` has no symbolic links.
fn check_mount(real: &Path, mounts: &str) -> Result<()> {
    let path = real.to_string_lossy().replace('\\', "\\134").replace(' ', "\\040");
    let path = path.replace('\t', "\\011").replace('\n', "\\012");
    let mounts = mounts.lines().filter_map(|line| {
        let (mount, file_system) = line.split_once(" - ")?;
        Some((mount.split(' ').nth(4)?, file_system.split(' ').next()?))
    });
    let above = mounts.filter(|(mount_point, _)| Path::new(&path).starts_with(mount_point));
    match above.max_by_key(|(mount_point, _)| mount_point.len()) {
        Some((mount_point, _)) if mount_point == path => Err(Error::invalid(
            "the file is mounted alone, so it would not share its log with the original; mount its \
             directory",
        )),
        Some((mount_point, kind)) if is_shared(mount_point, kind) => Err(Error::invalid(format!(
            "the file is on {kind}, where SQLite cannot exclude other hosts; put it on a local disk, \
             or use a database server"
        ))),
        _ => Ok(()),
    }
}

fn is_shared(mount_point: &str, file_system: &str) -> bool {
    NETWORK.contains(&file_system)
        || file_system.strip_prefix("fuse.").is_some_and(|kind| !LOCAL_FUSE.contains(&kind))
        || (FROM_HOST.contains(&file_system) && mount_point != "/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_on_a_shared_file_system_or_mounted_alone_is_refused() {
        let mounts = "\
            22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
            30 22 0:40 / /mnt/team\\040share rw - nfs4 server:/export rw\n\
            31 30 0:41 / /mnt/team\\040share/scratch rw - tmpfs tmpfs rw\n\
            32 22 0:42 / /remote rw - fuse.sshfs host:/ rw\n\
            33 22 0:43 / /rootless rw - fuse.fuse-overlayfs overlay rw\n\
            35 22 0:44 / /shared rw - virtiofs host rw\n\
            34 22 8:1 /srv/locks.db /app/locks.db rw - ext4 /dev/sda1 rw\n";
        for (path, refusal) in [
            ("/var/lib/locks.db", None),
            ("/mnt/team share/locks.db", Some("on nfs4")),
            ("/mnt/team share/scratch/locks.db", None),
            ("/mnt/team shared/locks.db", None),
            ("/remote/locks.db", Some("on fuse.sshfs")),
            ("/shared/locks.db", Some("on virtiofs")),
            ("/rootless/locks.db", None),
            ("/app/locks.db", Some("mounted alone")),
            ("/app/locks.db2", None),
        ] {
            let said = check_mount(Path::new(path), mounts).err().map(|error| error.to_string());
            assert_eq!(said.is_some(), refusal.is_some(), "{path}: {said:?}");
            assert!(said.unwrap_or_default().contains(refusal.unwrap_or_default()), "{path}");
        }
        assert!(check_mount(Path::new("/locks.db"), "1 0 0:1 / / rw - 9p none rw\n").is_ok());
    }

    #[test]
    fn only_an_offset_of_the_monotonic_clock_is_refused() {
        assert!(check_clock("").is_ok());
        assert!(
            check_clock("monotonic           0         0\nboottime         100         0\n")
                .is_ok()
        );
        assert!(
            check_clock("monotonic       -3600         0\nboottime           0         0\n")
                .is_err()
        );
    }
}
