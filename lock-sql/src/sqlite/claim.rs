//! Keeps a new file from granting while holders of the one that it replaced are still at work.
//!
//! A file that is deleted or replaced lives on for those who have it open, and the new one knows
//! nothing of their locks. So each session holds a read lock on one byte of the *directory*, chosen by
//! the file's name and inode, and no session starts while another has a byte of the same name. The old
//! sessions end at their next request, and the kernel frees the byte of a process that dies.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use lock_core::{Error, ErrorKind, Result};
use nix::{
    fcntl::{FcntlArg, fcntl},
    libc::{F_RDLCK, F_UNLCK, F_WRLCK, flock, off_t},
};

use super::error::of_io;

/// Where `off_t` has 32 bits the bytes are others, so such a process sees only the claims of its like.
const BYTES_PER_NAME: off_t = 1 << (off_t::BITS / 2);
const NAMES: u32 = 1 << (off_t::BITS / 2 - 2);

pub(super) struct Claim {
    path: PathBuf,
    identity: (u64, u64),
    _directory: File,
}

impl Claim {
    pub(super) fn take(path: &Path) -> Result<Self> {
        let failed = |error| of_io("cannot lock the file's directory", error);
        let real = path.canonicalize().map_err(failed)?;
        let directory = File::open(real.parent().unwrap_or(&real)).map_err(failed)?;
        let identity = identity(path).map_err(failed)?;

        // Every version must pick the same byte, so the hash is spelled out.
        let name = real.file_name().unwrap_or_default().as_bytes();
        let hash =
            name.iter().fold(0_u32, |hash, byte| hash.wrapping_mul(16_777_619) ^ u32::from(*byte));
        let first = (hash % NAMES) as off_t * BYTES_PER_NAME;
        let own = first + (identity.1 as off_t).rem_euclid(BYTES_PER_NAME - 2) + 1;
        let others = [first..own, own + 1..first + BYTES_PER_NAME];
        if is_contested(&directory, own, others).map_err(failed)? {
            let message =
                "the file has been replaced, and a client of the old one may still hold locks";
            return Err(Error::unavailable(message));
        }
        Ok(Self { path: path.to_owned(), identity, _directory: directory })
    }

    /// Fails, and so ends the session, once the path leads to another file or to none.
    pub(super) fn check(&self) -> Result<()> {
        match identity(&self.path) {
            Ok(identity) if identity == self.identity => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(of_io("cannot find the file", error))
            }
            _ => Err(Error::new(ErrorKind::Lost, "the file has been deleted or replaced")),
        }
    }
}

/// It must not open the file: closing any descriptor of it would drop SQLite's locks.
fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::metadata(path).map(|file| (file.dev(), file.ino()))
}

/// Locks the byte `own`, and then says whether anyone has one of `others`.
fn is_contested(directory: &File, own: off_t, others: [Range<off_t>; 2]) -> io::Result<bool> {
    let lock = |kind: i32, l_start, l_len| flock {
        l_type: kind as _,
        l_whence: 0,
        l_start,
        l_len,
        l_pid: 0,
    };
    fcntl(directory, FcntlArg::F_OFD_SETLK(&lock(F_RDLCK, own, 1)))?;
    for range in others {
        let mut found = lock(F_WRLCK, range.start, range.end - range.start);
        fcntl(directory, FcntlArg::F_OFD_GETLK(&mut found))?;
        if i32::from(found.l_type) != F_UNLCK {
            return Ok(true);
        }
    }
    Ok(false)
}
