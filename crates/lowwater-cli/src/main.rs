//! The `lowwater` command.

fn main() {
    lowwater_cli::clean_up_on_signals();
    std::process::exit(lowwater_cli::run(std::env::args_os()));
}
