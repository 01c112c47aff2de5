use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash},
};

/// Gives back the memory of a map that was once much larger. It is cheap to call on every removal.
pub fn shrink<K: Eq + Hash, V, S: BuildHasher>(map: &mut HashMap<K, V, S>) {
    if map.capacity() > 128.max(map.len() * 8) {
        map.shrink_to(map.len() * 2);
    }
}
