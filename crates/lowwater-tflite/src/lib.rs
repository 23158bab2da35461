//! Reads a TFLite file into a Lowwater graph, and writes a plan that TFLite Micro obeys.
//! `docs/tflite-micro.md` has the rules.
//!
//! [`shrink`] reorders a model's operators and gives its tensors offsets, in a file that the
//! unmodified interpreter runs with the same results. To meet a budget it also tiles them.
//!
//! ```
//! use lowwater::Options;
//! use lowwater_tflite::{Kernels, Verdict, shrink};
//!
//! let file = std::fs::read("tests/fixtures/branches.tflite")?;
//! let shrunk = shrink(&file, Kernels::Any, &Options::default())?;
//! assert_eq!(shrunk.verdict, Verdict::Planned);
//! assert!(shrunk.after_bytes < shrunk.before_bytes);
//!
//! // The new file carries its plan, so a second pass finds nothing to gain.
//! let again = shrink(&shrunk.file, Kernels::Any, &Options::default())?;
//! assert_eq!((again.verdict, again.before_bytes), (Verdict::NoGain, shrunk.after_bytes));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A goal bounds the whole arena, on a [`Device`]:
//!
//! ```
//! use lowwater::{Goal, Options};
//! use lowwater_tflite::{Core, Device, Kernels, TfliteError, shrink};
//!
//! let file = std::fs::read("tests/fixtures/branches.tflite")?;
//! let device = Device { core: Some(Core::CortexM4), ..Kernels::CmsisNn.into() };
//! let Err(TfliteError::OverBudget(missed)) = shrink(&file, device, &Options::new(Goal::Budget(100)))
//! else {
//!     panic!("the interpreter's records alone take more");
//! };
//! let least = missed.least.after.bytes;
//! assert!(shrink(&file, device, &Options::new(Goal::Budget(least)))?.after.bytes <= least);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`graph_spec`] only reads the model, for any pass of the `lowwater` crate.

mod builtin;
mod device;
mod error;
mod flatbuffer;
mod interpreter;
mod kernels;
mod lower;
mod model;
mod planning;
mod shrink;
mod tiling;
mod write;

pub use device::{Core, Device, Kernels, WordSize};
pub use error::{OverBudget, TfliteError};
pub use interpreter::Arena;
pub use planning::graph_spec;
pub use shrink::{Chart, Shrunk, TiledRegion, Verdict, shrink, sweep};
