//! `lockctl`: `flock` for a fleet.

fn main() -> std::process::ExitCode {
    lock_cli::main()
}
