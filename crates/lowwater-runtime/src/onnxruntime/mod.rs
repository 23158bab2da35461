//! The back end that hands segments to ONNX Runtime.

mod encode;
mod library;
mod session;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use lowwater_onnx::{Body, Model, Node, TensorType, ValueId};

use crate::backend::{Backend, Kernel, Orders};
use crate::editor::Editor;
use library::Library;
use session::Session;

const NAME: &str = "onnxruntime";

/// A larger constant stays with our weights and is lent as an input, so it is not held twice.
const MAX_EMBEDDED_BYTES: usize = 4096;

pub(crate) struct OnnxRuntime {
    path: Option<PathBuf>,
    threads: usize,
}

impl OnnxRuntime {
    pub fn new(path: Option<PathBuf>, threads: usize) -> Self {
        Self { path, threads }
    }

    /// The types that ONNX Runtime infers for the `used` outputs of a node that has none yet.
    pub fn output_types(
        &self,
        model: &Model,
        node: &Node,
        used: &[bool],
    ) -> Result<Vec<TensorType>, String> {
        let fresh = |(at, &is_used): (usize, &bool)| {
            is_used.then(|| ValueId::from_usize(model.values.len() + at))
        };
        let outputs = used.iter().enumerate().map(fresh).collect();
        let body = body(model, vec![Node { outputs, ..node.clone() }]);
        let infer = || {
            let library = Library::shared(self.path.as_deref(), self.threads)?;
            let session = Session::new(library, &encode::model(model, &body)?, vec![], vec![], 1)?;
            (0..body.outputs.len()).map(|at| session.output_type(at)).collect::<Result<_, _>>()
        };
        infer().map_err(|cause: String| format!("{NAME}: {cause}"))
    }

    fn open(&self, model: &Model, body: &Body, threads: usize) -> Result<Session, String> {
        let library = Library::shared(self.path.as_deref(), self.threads)?;
        let ports = |ids: &[ValueId]| -> Vec<_> {
            ids.iter().map(|&id| (encode::name(id), model.values[id].ty.clone())).collect()
        };
        let file = encode::model(model, body)?;
        Session::new(library, &file, ports(&body.inputs), ports(&body.outputs), threads)
    }
}

/// Every tensor that `nodes` write is an output. ONNX Runtime then fills our memory with it, and
/// refuses to if the shape that we planned for is wrong.
fn body(model: &Model, nodes: Vec<Node>) -> Body {
    let outputs: Vec<_> = nodes.iter().flat_map(|node| &node.outputs).flatten().copied().collect();
    let mut seen: HashSet<_> = outputs.iter().copied().collect();
    let is_embedded = |id: ValueId| {
        let constant = model.values[id].constant.as_ref();
        constant.is_some_and(|data| data.byte_count() <= MAX_EMBEDDED_BYTES)
    };
    let reads = nodes.iter().flat_map(Node::reads);
    let inputs = reads.filter(|&id| seen.insert(id) && !is_embedded(id)).collect();
    Body { attribute: String::new(), inputs, nodes, outputs }
}

impl Backend for OnnxRuntime {
    fn name(&self) -> &'static str {
        NAME
    }

    fn accepts(&self, model: &Model, node: &Node) -> Result<(), String> {
        self.open(model, &body(model, vec![node.clone()]), 1).map(drop)
    }

    /// It is lent tensors that are apart.
    fn has_sub_tensors(&self) -> bool {
        false
    }

    /// One node, which holds the segment as its body.
    fn lower(
        &self,
        editor: &mut Editor,
        segment: Vec<Node>,
        _: &[ValueId],
    ) -> Result<Vec<Node>, String> {
        let name = segment.first().map(|node| node.name.clone()).unwrap_or_default();
        let op_type = Vec::from_iter(segment.iter().map(Node::kind)).join("+");
        let body = body(&editor.model, segment);
        let [inputs, outputs] =
            [&body.inputs, &body.outputs].map(|ids| ids.iter().copied().map(Some).collect());
        let (domain, bodies) = (NAME.into(), vec![body]);
        Ok(vec![Node { name, op_type, domain, inputs, outputs, bodies, ..Node::default() }])
    }

    fn kernel(&self, model: &Model, node: &Node, _: &Orders) -> Result<Kernel, String> {
        let session = Arc::new(self.open(model, &node.bodies[0], self.threads)?);
        let metered = session.clone();
        Ok(Kernel {
            own_bytes: Some(Box::new(move || metered.peak_bytes())),
            ..Kernel::fallible(move |operands, _| session.run(operands))
        })
    }
}
