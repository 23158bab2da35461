//! Runs an ONNX model inside a planned arena. `docs/runtime.md` has the rules.
//!
//! [`Session::new`] divides the model among back ends, lets each lower its share, plans the
//! result, and reads the weights. After that, native operators allocate nothing.

mod backend;
mod editor;
mod error;
mod execute;
mod memory;
mod native;
mod onnxruntime;
mod partition;
mod program;
mod resizable;
mod session;
mod weights;

pub use error::RuntimeError;
pub use execute::Executor;
pub use resizable::Resizable;
pub use session::{Footprint, Output, Session, Settings, StepTime};
