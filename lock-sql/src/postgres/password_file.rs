//! libpq's password file. Each line is `host:port:database:user:password`.

use std::{fs, path::Path};

use super::config::SOCKET_FOLDERS;

/// The password on the first line that matches. As for psql, a file that is missing or that others
/// may use has none.
pub(super) fn find(file: &Path, host: (&str, u16), database: &str, user: &str) -> Option<String> {
    let bytes = fs::read(file).ok().filter(|_| !is_exposed(file))?;
    let (name, port) = (host.0, host.1.to_string());
    let is_default_socket = SOCKET_FOLDERS.split(',').any(|folder| folder == name);
    let wanted = [if is_default_socket { "localhost" } else { name }, &port, database, user];
    let text = String::from_utf8_lossy(&bytes);
    let mut lines =
        text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
    lines.find_map(|line| {
        let fields = fields(line.trim_end_matches('\r'));
        let matches =
            fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        fields.into_iter().nth(wanted.len()).filter(|_| matches)
    })
}

#[cfg(unix)]
pub(super) fn is_exposed(file: &Path) -> bool {
    use std::os::unix::fs::PermissionsExt;

    fs::metadata(file).is_ok_and(|file| file.permissions().mode() & 0o077 != 0)
}

#[cfg(not(unix))]
pub(super) fn is_exposed(_: &Path) -> bool {
    false
}

/// A backslash makes the next character plain.
fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or(character)),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}
