//! Passwords that change while the program runs.

use std::{fmt, fs, path::PathBuf, sync::Arc};

use futures_util::future::BoxFuture;

use crate::api::{Error, Result};

type Callback = dyn Fn() -> BoxFuture<'static, Result<String>> + Send + Sync;

/// Where the password of each new connection comes from.
#[derive(Clone)]
pub(crate) enum PasswordSource {
    File(PathBuf),
    Callback(Arc<Callback>),
}

impl PasswordSource {
    pub(super) async fn get(&self) -> Result<String> {
        match self {
            Self::Callback(callback) => {
                callback().await.map_err(|error| error.context("cannot get the password"))
            }
            Self::File(file) => {
                let unreadable = |error| Error::invalid(format!("password_file={file:?}: {error}"));
                let text = fs::read_to_string(file).map_err(unreadable)?;
                match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
                    "" => Err(Error::invalid(format!("password_file={file:?} is empty"))),
                    password => Ok(password.to_owned()),
                }
            }
        }
    }
}

impl fmt::Debug for PasswordSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => f.debug_tuple("File").field(file).finish(),
            Self::Callback(_) => f.write_str("Callback"),
        }
    }
}
