//! How a key and its value are stored in a Lease.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use lock_core::{Error, ErrorKind, Result, store::Item};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// The server stamps each write under this name.
pub(crate) const MANAGER: &str = "lock-any";
const KEY: &str = "lock-any/key";
const VALUE: &str = "lock-any/value";
const FOLDER: &str = "lock-any/folder";

/// The server stamps whole seconds, and another API server's clock may be behind by the rest.
const STAMP_ALLOWANCE: Duration = Duration::from_millis(1500);

/// The start of the key as far as an object's name allows, and a hash that keeps keys apart.
pub(crate) fn object_name(key: &str) -> String {
    // The folder of the queues is left out, so that the lock's own name stands out.
    let shown = key.replacen("/locks/", "/", 1).to_ascii_lowercase().replace("%2f", "/");
    let words = shown.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let start: String = words.flat_map(|word| word.chars().chain(['-'])).take(60).collect();
    format!("{}-{}", start.trim_end_matches('-'), hash(key)).trim_start_matches('-').to_owned()
}

/// Selects the Leases of the folder that `key` is in.
pub(crate) fn selector(key: &str) -> String {
    format!("{FOLDER}={}", folder(key))
}

fn folder(key: &str) -> String {
    hash(key.rsplit_once('/').map_or("", |(folder, _)| folder))
}

fn hash(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}

pub(crate) fn new(key: &str, value: &str) -> Value {
    json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {
            "name": object_name(key),
            "labels": { "app.kubernetes.io/managed-by": "lock-any", FOLDER: folder(key) },
            "annotations": { KEY: key, VALUE: value },
        },
        "spec": { "holderIdentity": value.lines().next() },
    })
}

/// A merge patch. An update would not do: for a Lease that is gone, it ignores the version and
/// creates one.
pub(crate) fn patch(value: &str, version: &str) -> Value {
    json!({
        "metadata": { "resourceVersion": version, "annotations": { VALUE: value } },
        "spec": { "holderIdentity": value.lines().next() },
    })
}

/// The key, if the Lease is ours. A copy under another name is not.
pub(crate) fn key_of(lease: &Lease) -> Option<&str> {
    let key = lease.metadata.annotations.as_ref()?.get(KEY)?;
    (lease.metadata.name == Some(object_name(key))).then_some(key)
}

/// `now` is the server's time. A Lease's own `renewTime` would be a client's.
pub(crate) fn item(key: &str, lease: Lease, now: Duration) -> Result<Item> {
    let is_ours = key_of(&lease) == Some(key);
    let metadata = lease.metadata;
    let value = metadata.annotations.and_then(|mut annotations| annotations.remove(VALUE));
    let Some((value, version)) = value.zip(metadata.resource_version).filter(|_| is_ours) else {
        let message =
            format!("the Lease {} is not lock-any's, and is left alone", object_name(key));
        return Err(Error::new(ErrorKind::Other, message));
    };
    // Another manager's stamp counts only on a Lease that has none of ours, as after a restore.
    let stamps = metadata.managed_fields.into_iter().flatten().filter_map(|fields| {
        let seconds = u64::try_from(fields.time?.0.as_second()).ok()?;
        Some((fields.manager.as_deref() == Some(MANAGER), seconds))
    });
    let seconds = stamps.max().map(|(_, seconds)| seconds);
    // Without a stamp nothing is known to have expired.
    let written = seconds.map_or(now, Duration::from_secs) + STAMP_ALLOWANCE;
    Ok(Item::new(value, version, written, now))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn object_name_is_recognisable_valid_and_never_shared() {
        assert_eq!(
            object_name("locks/locks/Jobs%2Fnight_1"),
            "locks-jobs-night-1-3c1dc0d56a3d5c8675f8a66428b10a1b"
        );
        let long = format!("n/locks/{}", "a".repeat(1536));
        let keys = ["n/locks/a", "n/locks/A", "n/locks/a.", "_/locks/_", "n/sessions/a", &long];
        let names: std::collections::HashSet<_> = keys.map(object_name).into();
        assert_eq!(names.len(), keys.len());
        for name in names {
            assert!(name.len() <= 93 && !name.starts_with('-') && !name.contains("--"), "{name}");
            assert!(
                name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
            );
        }
    }
}
