//! Puts the channels of images last, where vectors can run along them. That order spreads from
//! each convolution or pool through the operators that do not mind it, and transposes appear only
//! where it starts and ends.

use std::collections::{HashMap, HashSet};

use lowwater_onnx::{AttributeValue, Node, ValueId};

use super::CHANNELS_LAST;
use crate::editor::{Editor, set, set_axes};
use crate::native::call::Call;
use crate::native::kernels::is_elementwise;

pub(super) fn channels_last(
    editor: &mut Editor,
    nodes: Vec<Node>,
    results: &[ValueId],
) -> Result<Vec<Node>, String> {
    let (twins, unwritten) = Default::default();
    let mut pass = Pass { editor, nodes: Vec::new(), twins, unwritten };
    nodes.into_iter().try_for_each(|node| pass.add(node))?;
    results.iter().for_each(|&id| pass.restore(id));
    Ok(pass.nodes)
}

struct Pass<'a> {
    editor: &'a mut Editor,
    nodes: Vec<Node>,
    /// The same elements with the channels last, by value and the rank that it is broadcast to.
    twins: HashMap<(ValueId, usize), ValueId>,
    /// Values of which only the twin has been computed.
    unwritten: HashSet<ValueId>,
}

/// The axes of an image, with the channels last.
fn order(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// Where that order puts `axis`.
fn moved(axis: usize, rank: usize) -> usize {
    match axis {
        0 => 0,
        1 => rank - 1,
        _ => axis - 1,
    }
}

impl Pass<'_> {
    fn add(&mut self, mut node: Node) -> Result<(), String> {
        let call = Call { model: &self.editor.model, node: &node };
        let rank = node.output(0).map_or(0, |id| self.editor.shape(id).len());
        let follows = node
            .reads()
            .any(|id| self.unwritten.contains(&id) && self.editor.shape(id).len() == rank);
        match node.standard_type() {
            "Conv" => {
                // Constant weights are rearranged as they are read.
                if !call.is_constant(1) {
                    let (weights, order) = (call.id(1)?, Vec::from_iter((2..rank).chain([1, 0])));
                    self.restore(weights);
                    node.inputs[1] = Some(self.editor.transpose(&mut self.nodes, weights, &order));
                }
                self.convert(&mut node, 1, rank);
            }
            "MaxPool" | "AveragePool" | "ConvInteger" | "ConvTranspose" => {
                self.convert(&mut node, 1, rank)
            }
            "Resize" if follows => {
                set(&mut node, CHANNELS_LAST, AttributeValue::Int(1));
                self.convert(&mut node, 1, rank);
            }
            "QuantizeLinear" | "DequantizeLinear" if follows && call.input(1)?.elements() == 1 => {
                self.convert(&mut node, 1, rank);
            }
            "QLinearAdd" | "QLinearMul" if follows => self.convert(&mut node, 2, rank),
            "ReduceMax" | "ReduceMean" | "ReduceMin" | "ReduceSum" if follows => {
                let axes: Vec<_> = call.reduced_axes()?.iter().map(|&a| moved(a, rank)).collect();
                set_axes(&mut node, "axes", &axes);
                self.convert(&mut node, 1, rank);
            }
            "Concat" | "Split" if follows => {
                let axis = moved(call.axis(0)?, rank) as i64;
                set(&mut node, "axis", AttributeValue::Int(axis));
                self.convert(&mut node, usize::MAX, rank);
            }
            name if follows && is_elementwise(name) => self.convert(&mut node, usize::MAX, rank),
            _ => {}
        }
        node.reads().for_each(|id| self.restore(id));
        self.nodes.push(node);
        Ok(())
    }

    /// Gives the outputs and the first few inputs their channels last.
    fn convert(&mut self, node: &mut Node, inputs: usize, rank: usize) {
        for id in node.inputs.iter_mut().take(inputs).flatten() {
            *id = self.twin(*id, rank);
        }
        for id in node.outputs.iter_mut().flatten() {
            let axes = order(rank).into_iter().map(Some).collect();
            let twin = self.editor.derive(*id, "channels_last", axes);
            self.twins.insert((*id, rank), twin);
            self.unwritten.insert(*id);
            *id = twin;
        }
    }

    fn twin(&mut self, id: ValueId, rank: usize) -> ValueId {
        if let Some(&twin) = self.twins.get(&(id, rank)) {
            return twin;
        }
        self.restore(id);
        let (added, mut whole) = (rank.saturating_sub(self.editor.shape(id).len()), id);
        if added > 0 {
            let axes = (0..rank).map(|axis| axis.checked_sub(added)).collect();
            whole = self.editor.derive(id, "broadcast", axes);
            self.nodes.push(self.editor.node("Reshape", &[id], whole));
        }
        let twin = self.editor.transpose(&mut self.nodes, whole, &order(rank));
        self.twins.insert((id, rank), twin);
        twin
    }

    /// Makes sure that `id` exists in the file's layout.
    fn restore(&mut self, id: ValueId) {
        if self.unwritten.remove(&id) {
            let rank = self.editor.shape(id).len();
            let order: Vec<_> = (0..rank).map(|axis| moved(axis, rank)).collect();
            self.nodes.push(self.editor.transpose_into(self.twins[&(id, rank)], &order, id));
        }
    }
}
