//! The `lowwater` command, as a library so that the Python package can offer it too.
//!
//! ```
//! assert_eq!(lowwater_cli::run(["lowwater", "--version"]), 0);
//! assert_eq!(lowwater_cli::run(["lowwater", "plan", "absent.onnx"]), 2);
//! ```

mod answer;
mod buffer_table;
mod commands;
mod draft;
mod flags;
mod input;
mod models;
mod npy;
mod output_file;
mod point_file;
mod progress;
mod report;
mod table;

use std::ffi::OsString;

use clap::Parser;
pub use draft::clean_up_on_signals;
pub use output_file::write_file;

/// Plans a neural network into a byte budget, and proves the plan.
#[derive(Parser)]
#[command(name = "lowwater", bin_name = "lowwater", version)]
#[command(after_help = "Exit status: 0 success, 1 a sound \"no\", 2 bad input or usage.")]
struct Arguments {
    #[command(subcommand)]
    command: commands::Command,
    /// Print the result as one JSON object.
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

/// Runs the command line `argv`, whose first item is the program's name. Returns the exit status.
pub fn run(argv: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> i32 {
    match Arguments::try_parse_from(argv) {
        Ok(arguments) => answer::print(arguments.command.run(), arguments.json),
        Err(usage) => {
            // There is nowhere left to report a failure to print.
            let _ = usage.print();
            usage.exit_code()
        }
    }
}
