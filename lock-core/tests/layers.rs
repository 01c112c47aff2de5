//! Each folder of `src` imports only from those below it.

use std::{fs, path::Path};

/// From the bottom up.
const LAYERS: [&str; 11] = [
    "system",
    "api",
    "config",
    "proto",
    "backend",
    "net",
    "runtime",
    "store",
    "memory",
    "recipes",
    "simulation",
];

/// The code of the files in `folder`, without comments and tests.
fn code_in(folder: &Path) -> Vec<(String, String)> {
    let mut files = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.file_stem().unwrap() == "tests" {
            continue;
        } else if path.is_dir() {
            files.extend(code_in(&path));
            continue;
        }
        let text = fs::read_to_string(&path).unwrap();
        let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let code = lines.map(|line| line.split("//").next().unwrap().trim()).collect();
        files.push((path.display().to_string(), code));
    }
    files
}

/// The first segment of each path that follows a `crate::`.
fn roots(after: &str) -> Vec<&str> {
    let word = |text: &'_ str| text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(0);
    let (mut roots, mut depth) =
        (Vec::from_iter((word(after) > 0).then(|| &after[..word(after)])), 0);
    for (at, c) in after.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        if depth == 0 {
            break;
        }
        let rest = after[at + 1..].trim_start();
        if depth == 1 && "{,".contains(c) && word(rest) > 0 {
            roots.push(&rest[..word(rest)]);
        }
    }
    roots
}

#[test]
fn no_import_points_up_or_goes_through_the_crates_root() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert_eq!(
        fs::read_dir(&source).unwrap().count(),
        LAYERS.len() + 1,
        "a file or folder has no layer"
    );
    for (height, layer) in LAYERS.iter().enumerate() {
        for (file, code) in code_in(&source.join(layer)) {
            // What the exported macros expand to is the code of their users.
            let code = code.replace("$crate::", "");
            for root in code.split("crate::").skip(1).flat_map(roots) {
                assert!(LAYERS[..=height].contains(&root), "{file} imports crate::{root}");
            }
        }
    }
}
