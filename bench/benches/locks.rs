//! `cargo bench`. See docs/maintainers/performance.md for the options.

fn main() {
    lock_bench::main();
}
