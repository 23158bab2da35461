//! Keeps a running training step within a budget, by dropping values and making them again.
//!
//! A front end tells a [`Ledger`] of each kernel call as it happens, and of each saved value that
//! the backward asks for. The ledger answers which value to drop or offload, and which calls to
//! repeat. It holds no tensor and runs nothing.
//!
//! What happened is a [`Course`]. [`Lowered`] makes it a graph for [`lowwater::plan()`], and
//! the checked schedule into a [`Guide`], which a later step follows while its calls match.
//!
//! A [`Pool`] keeps the memory of a step's tensors from growing the process beyond their peak.

mod course;
mod fingerprint;
mod guide;
mod ledger;
mod lowering;
mod pool;

pub use course::{Call, CallId, Course, Event, Few, Needs, Origin, Others, ValueId, Work};
pub use fingerprint::Fingerprint;
pub use guide::Guide;
pub use ledger::{Chores, Keeper, Ledger, Made};
pub use lowering::Lowered;
pub use pool::Pool;
