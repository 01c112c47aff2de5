//! libpq's connection services: sections of `key=value` lines, which come after the URL and before the
//! environment.

use std::{env, fs, io, path::PathBuf};

use lock_core::{Error, Result};

use crate::keys::Values;

/// Adds the settings of the service that `values` name, if any.
pub(super) fn read(values: &mut Values) -> Result<()> {
    let Some(service) = values.get("service").map(str::to_owned) else { return Ok(()) };
    let own = values.get("servicefile").map(PathBuf::from);
    let own = own.or_else(|| Some(env::home_dir()?.join(".pg_service.conf")));
    let folder = env::var_os("PGSYSCONFDIR").unwrap_or("/etc/postgresql-common".into());
    let files: Vec<_> =
        own.into_iter().chain([PathBuf::from(folder).join("pg_service.conf")]).collect();
    for file in &files {
        let bytes = match fs::read(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            bytes => bytes
                .map_err(|error| Error::invalid(format!("the service file {file:?}: {error}")))?,
        };
        let text = String::from_utf8_lossy(&bytes);
        let Some(lines) = section(&text, &service) else { continue };
        // As for libpq, the first line with a key counts.
        for (number, line) in lines.into_iter().rev() {
            let (key, value) = line.split_once('=').unwrap_or_default();
            if !values.set_default(key.trim(), value.to_owned()) {
                return Err(Error::invalid(format!(
                    "line {number} of {file:?} is no setting of libpq"
                )));
            }
        }
        return Ok(());
    }
    Err(Error::invalid(format!("the service {service:?} is in none of {files:?}")))
}

/// The lines that say something, with their numbers.
fn section<'a>(text: &'a str, service: &str) -> Option<Vec<(usize, &'a str)>> {
    let mut lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    lines.find(|(_, line)| *line == format!("[{service}]"))?;
    let section = lines.take_while(|(_, line)| !line.starts_with('['));
    Some(section.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).collect())
}
