//! The back end that hands segments to ONNX Runtime.

mod allocator;
mod encode;
mod library;
mod session;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use lowwater_onnx::{Body, Data, Model, Node, ValueId};

use crate::backend::{Backend, Kernel, Orders};
use crate::editor::Editor;
use library::Library;
use session::Session;

pub(crate) const NAME: &str = "onnxruntime";

/// A larger constant stays with our weights and is lent as an input, so it is not held twice.
const MAX_EMBEDDED_BYTES: usize = 4096;

pub(crate) struct OnnxRuntime {
    path: Option<PathBuf>,
    threads: usize,
    /// By their files, in which a range of the model's file stands for its bytes.
    sessions: Mutex<HashMap<Vec<u8>, Weak<Session>>>,
}

/// A session for one node, and the values that it must be given.
pub(crate) struct Opened {
    pub session: Arc<Session>,
    pub inputs: Vec<ValueId>,
}

impl OnnxRuntime {
    pub fn new(path: Option<PathBuf>, threads: usize) -> Self {
        Self { path, threads, sessions: Mutex::default() }
    }

    pub fn open_node(&self, whole: &Model, node: &Node) -> Result<Opened, String> {
        // Without their names and numbers, nodes that are alike share a session.
        let mut model = Model { opsets: whole.opsets.clone(), ..Model::default() };
        let (mut node, mut origins) = (Node { name: String::new(), ..node.clone() }, Vec::new());
        let captured = node.captured.iter_mut().map(|(_, id)| id);
        for id in node.inputs.iter_mut().chain(&mut node.outputs).flatten().chain(captured) {
            let own = model.values.push(whole.values[*id].clone());
            model.varying.extend(whole.varying.contains(id).then_some(own));
            origins.push(std::mem::replace(id, own));
        }
        let outputs = node.outputs.iter().flatten().copied().collect();
        let body = body(&model, vec![node.clone()], outputs);
        // `Scan` needs its inputs' shapes, and so may a standard operator that is written with it.
        let is_plain = matches!(
            node.standard_type(),
            "" | "Compress"
                | "Loop"
                | "NonMaxSuppression"
                | "NonZero"
                | "SimplifiedLayerNormalization"
                | "Unique"
        );
        let inputs = body.inputs.iter().map(|id| origins[id.index()]).collect();
        Ok(Opened { session: self.open(&model, &body, !is_plain)?, inputs })
    }

    fn open(&self, model: &Model, body: &Body, has_shapes: bool) -> Result<Arc<Session>, String> {
        let read = |data: &Data| data.read().map_err(|error| error.to_string());
        let key = encode::model(model, body, has_shapes, &|data| match data {
            Data::Embedded { offset, .. } => Ok(offset.to_le_bytes().into()),
            other => read(other),
        })?;
        let mut sessions = self.sessions.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(session) = sessions.get(&key).and_then(Weak::upgrade) {
            return Ok(session);
        }
        let library = Library::shared(self.path.as_deref(), self.threads)?;
        let names = body.inputs.iter().chain(&body.outputs).map(|&id| encode::name(id)).collect();
        let file = encode::model(model, body, has_shapes, &read)?;
        let session = Arc::new(Session::new(library, &file, names, self.threads)?);
        sessions.retain(|_, session| session.strong_count() > 0);
        sessions.insert(key, Arc::downgrade(&session));
        Ok(session)
    }
}

fn body(model: &Model, nodes: Vec<Node>, outputs: Vec<ValueId>) -> Body {
    let mut seen: HashSet<_> =
        nodes.iter().flat_map(|node| &node.outputs).flatten().copied().collect();
    // This rearranges its weights at every step of a sequence, unless they are its own.
    let is_recurrence = matches!(&nodes[..], [node] if node.op_type == "DynamicQuantizeLSTM");
    let is_embedded = |id: ValueId| {
        let constant = model.values[id].constant.as_ref().filter(|_| !model.varying.contains(&id));
        constant.is_some_and(|data| is_recurrence || data.byte_count() <= MAX_EMBEDDED_BYTES)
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
        self.open_node(model, node).map(drop)
    }

    /// It is lent tensors that are apart.
    fn has_sub_tensors(&self) -> bool {
        false
    }

    /// One node, which holds the segment as its body. ONNX Runtime writes the results into our
    /// memory, and refuses to if the shapes that we planned for are wrong.
    fn lower(
        &self,
        editor: &mut Editor,
        segment: Vec<Node>,
        results: &[ValueId],
    ) -> Result<Vec<Node>, String> {
        let name = segment.first().map(|node| node.name.clone()).unwrap_or_default();
        let op_type = Vec::from_iter(segment.iter().map(Node::kind)).join("+");
        let body = body(&editor.model, segment, results.into());
        let [inputs, outputs] =
            [&body.inputs, &body.outputs].map(|ids| ids.iter().copied().map(Some).collect());
        let (domain, bodies) = (NAME.into(), vec![body]);
        Ok(vec![Node { name, op_type, domain, inputs, outputs, bodies, ..Node::default() }])
    }

    fn kernel(&self, model: &Model, node: &Node, _: &Orders) -> Result<Kernel, String> {
        let (session, reads) = (self.open(model, &node.bodies[0], false)?, node.inputs.len());
        let ids = node.inputs.iter().chain(&node.outputs).flatten();
        let types: Vec<_> = ids.map(|&id| model.values[id].ty.clone()).collect();
        Ok(Kernel::fallible(move |operands, _| session.run(&types, reads, operands)))
    }
}
