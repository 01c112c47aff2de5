//! Prints the public API in a rustdoc JSON file, an item a line.

use std::{collections::BTreeSet, env, error::Error};

/// Whether a type is `Send` or `Sync` is a promise. These are not stable, and so promise nothing.
const UNSTABLE_AUTO_TRAITS: [&str; 2] =
    ["core::marker::Freeze for", "core::marker::UnsafeUnpin for"];

fn main() -> Result<(), Box<dyn Error>> {
    let json = env::args_os().nth(1).ok_or("usage: list-public-api CRATE.json")?;
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let lines: BTreeSet<String> = api.items().map(ToString::to_string).collect();
    for line in lines {
        if !UNSTABLE_AUTO_TRAITS.iter().any(|name| line.contains(name)) {
            println!("{line}");
        }
    }
    Ok(())
}
