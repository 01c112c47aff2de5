//! `lockctl`, with `toy://` URLs.

fn main() -> std::process::ExitCode {
    lock_any::register(toy_backend::ToyBackend).expect("the scheme is free");
    lock_cli::main()
}
