//! Runs an ONNX model inside a planned arena. `docs/runtime.md` has the rules.
//!
//! [`Session::new`] divides the model among back ends, lets each lower its share, plans the
//! result, and reads the weights. After that, native operators allocate nothing. [`Resizable`] does
//! the same for shapes that change between runs, or depend on the data.
//!
//! ```
//! use bytemuck::cast_slice;
//! use lowwater_onnx::{ElementType, Model, TensorType};
//! use lowwater_runtime::{Session, Settings};
//!
//! // The model is y = 2 * relu(x).
//! let path = "../lowwater-onnx/tests/fixtures/doubled.onnx";
//! let model = Model::open(path, &[("batch".into(), 1)].into())?;
//! let mut session = Session::new(model, &Settings::default())?;
//! let ty = TensorType { element: ElementType::Float32, shape: vec![1, 4] };
//! session.set_input("x", &ty, cast_slice(&[-1.0_f32, 0.0, 1.0, 2.0]))?;
//! for output in session.run()? {
//!     assert_eq!(cast_slice::<u8, f32>(output.bytes), [0.0, 0.0, 2.0, 4.0]);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod allowance;
mod backend;
mod buffer;
mod editor;
mod error;
mod execute;
mod layout;
mod lowered;
mod machine;
mod memory;
mod native;
mod onnxruntime;
mod partition;
mod program;
mod resizable;
mod session;
mod weights;
mod widen;

pub use buffer::Buffer;
pub use error::RuntimeError;
pub use execute::Executor;
pub use resizable::{Input, OwnedOutput, Resizable};
pub use session::{Footprint, Output, Session, Settings, StepTime};
