//! Has a float16 model compute in float32, as ONNX Runtime does on a CPU. The weights of products
//! stay float16, and so do tensors that are only moved.

use std::collections::{HashMap, HashSet};

use bytemuck::pod_read_unaligned;
use lowwater_kernels::loops;
use lowwater_onnx::ElementType::{Float16, Float32};
use lowwater_onnx::{AttributeValue, Data, Node, ValueId};

use crate::backend::Backend;
use crate::editor::{Editor, set};

/// A constant of up to this many elements is widened once. A larger one is in each run.
const MAX_WIDENED_ELEMENTS: usize = 1 << 16;

pub(crate) fn widen(editor: &mut Editor, host: &dyn Backend) {
    if editor.model.values.iter().all(|value| value.ty.element != Float16) {
        return;
    }
    let nodes = std::mem::take(&mut editor.model.nodes);
    let (twins, unwritten, weights) = Default::default();
    let mut pass =
        Pass { editor, nodes: Vec::new(), twins, written: HashSet::new(), unwritten, weights };
    nodes.into_iter().for_each(|node| pass.add(node, host));
    pass.editor.model.outputs.clone().into_iter().for_each(|(_, id)| pass.narrow(id));
    pass.editor.model.nodes = pass.nodes;
}

struct Pass<'a> {
    editor: &'a mut Editor,
    nodes: Vec<Node>,
    /// The float32 value that stands for each float16 one.
    twins: HashMap<ValueId, ValueId>,
    /// The twins that have been computed.
    written: HashSet<ValueId>,
    /// Values of which only the twin has been computed.
    unwritten: HashSet<ValueId>,
    /// Transposes of constants.
    weights: HashSet<ValueId>,
}

impl Pass<'_> {
    fn add(&mut self, node: Node, host: &dyn Backend) {
        let follows = node.reads().any(|id| self.unwritten.contains(&id));
        if follows || host.accepts(&self.editor.model, &node).is_err() {
            let mut wide = node.clone();
            for (position, id) in wide.inputs.iter_mut().enumerate() {
                if let Some(id) = id.as_mut().filter(|_| !self.stays_narrow(&node, position)) {
                    *id = self.twin(*id);
                }
            }
            // A cast to float16 must still round.
            for id in wide.outputs.iter_mut().flatten().filter(|_| node.op_type != "Cast") {
                *id = self.twin(*id);
            }
            if host.accepts(&self.editor.model, &wide).is_ok() {
                for (id, twin) in node.reads().zip(wide.reads()).filter(|pair| pair.0 != pair.1) {
                    if self.editor.model.values[twin].constant.is_none()
                        && self.written.insert(twin)
                    {
                        self.cast(id, twin);
                    }
                }
                for (&id, &twin) in node.outputs.iter().flatten().zip(wide.outputs.iter().flatten())
                {
                    self.unwritten.extend((id != twin).then_some(id));
                    self.written.insert(twin);
                }
                return self.nodes.push(wide);
            }
        }
        if node.standard_type() == "Transpose" && node.reads().all(|id| self.is_weight(id)) {
            self.weights.extend(node.output(0));
        }
        node.reads().for_each(|id| self.narrow(id));
        self.nodes.push(node);
    }

    fn is_weight(&self, id: ValueId) -> bool {
        self.editor.model.values[id].constant.is_some() || self.weights.contains(&id)
    }

    fn stays_narrow(&self, node: &Node, position: usize) -> bool {
        let Some(id) = node.input(1).filter(|&id| position == 1 && self.is_weight(id)) else {
            return false;
        };
        let is_whole = node.int("group") == Ok(None) || node.int("group") == Ok(Some(1));
        match node.standard_type() {
            "MatMul" | "Gemm" => true,
            "Conv" => is_whole || self.editor.shape(id).get(1) > Some(&1),
            "ConvTranspose" => is_whole,
            _ => false,
        }
    }

    /// `id` itself, unless it is of float16.
    fn twin(&mut self, id: ValueId) -> ValueId {
        let value = &self.editor.model.values[id];
        if value.ty.element != Float16 {
            return id;
        }
        if let Some(&twin) = self.twins.get(&id) {
            return twin;
        }
        let is_small = value.ty.elements() <= MAX_WIDENED_ELEMENTS;
        let fixed = value
            .constant
            .as_ref()
            .filter(|_| is_small && !self.editor.model.varying.contains(&id));
        // One that cannot be read is reported when its cast is bound.
        let constant = fixed.and_then(|data| data.read().ok()).map(|bytes| {
            let halves: Vec<u16> = bytes.chunks_exact(2).map(pod_read_unaligned).collect();
            let mut floats = vec![0.0; halves.len()];
            loops::widen(&halves, &mut floats);
            Data::Memory(bytemuck::cast_slice(&floats).into())
        });
        let twin = self.editor.retyped(id, Float32);
        self.editor.model.values[twin].constant = constant;
        self.twins.insert(id, twin);
        twin
    }

    /// Makes sure that `id` exists in float16.
    fn narrow(&mut self, id: ValueId) {
        if self.unwritten.remove(&id) {
            self.cast(self.twins[&id], id);
        }
    }

    fn cast(&mut self, from: ValueId, to: ValueId) {
        let mut node = self.editor.node("Cast", &[from], to);
        set(&mut node, "to", AttributeValue::Int(self.editor.model.values[to].ty.element as i64));
        self.nodes.push(node);
    }
}
