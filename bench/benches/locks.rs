//! `cargo bench`. See docs/performance.md for the options.

fn main() {
    lock_bench::main();
}
