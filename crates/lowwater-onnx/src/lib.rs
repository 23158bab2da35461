//! Reads an ONNX file into a [`Model`] with concrete shapes, and that into a Lowwater graph.
//!
//! [`Model::open`] inlines functions, folds shape arithmetic and infers every shape. Weights stay
//! in their files until [`Data::read_at`] is asked for them. `docs/onnx.md` has the rules.
//!
//! ```
//! use lowwater_onnx::{Lowering, Model};
//!
//! let model = Model::open("tests/fixtures/doubled.onnx", &[("batch".into(), 8)].into())?;
//! let graph = model.to_graph(Lowering::default())?;
//! let plan = lowwater::deploy::deploy(&graph, &lowwater::Options::default())?.placed.plan;
//! // Each operator writes over its input, which is 8 by 4 floats.
//! assert_eq!(plan.arena_bytes, Some(128));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod attribute;
mod data;
mod error;
mod file;
mod fold;
mod folder;
mod infer;
mod lower;
mod mark;
mod model;
mod proto;
mod reinference;
mod resolve;
mod signature;
mod trace;
mod types;

pub use attribute::{Attribute, AttributeValue};
pub use data::{Data, Tensor};
pub use error::OnnxError;
pub use file::ModelFile;
pub use folder::Folder;
pub use infer::window::WindowAxis;
pub use lower::Lowering;
pub use mark::{Mark, Marks, Outlines};
pub use model::{Body, CONTRIB, Dims, Model, Node, Value, ValueId};
pub use proto::Metadata;
pub use signature::{Extent, Port, Signature};
pub use trace::{Decision, Replay, Runner, Stage, Trace};
pub use types::{ElementType, TensorType};
