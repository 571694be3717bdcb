//! The `rstar` command.

fn main() -> std::process::ExitCode {
    moe_rstar::cli::main()
}
