//! Reads the PyTorch Flight Recorder dumps of a job, and works out who waits for whom.
//! `docs/collectives.md` has the rules.
//!
//! ```no_run
//! use lowwater_flight::{Dump, explain};
//!
//! let mut dumps = Vec::new();
//! for path in ["trace_0", "trace_1"] {
//!     dumps.push((path.into(), Dump::from_pickle(&std::fs::read(path)?)?));
//! }
//! for cause in explain(&dumps, std::time::Duration::from_millis(250))?.causes {
//!     println!("{}", cause.message);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod call;
mod causes;
mod cycle;
mod dump;
mod error;
mod job;
mod meetings;
mod messages;
mod naming;
mod numbering;
mod stall;

use std::path::PathBuf;
use std::time::Duration;

pub use causes::{Cause, Finding, Wait};
pub use dump::Dump;
pub use error::Error;

/// Diagnoses the job that wrote `dumps`, one for each rank. A dump's path gives its rank.
///
/// Dumps whose clocks differ by more than `clock_skew` are taken for different jobs.
pub fn explain(dumps: &[(PathBuf, Dump)], clock_skew: Duration) -> Result<Finding, Error> {
    causes::diagnose(&job::Job::new(dumps)?, clock_skew)
}
