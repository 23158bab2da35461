//! Describes a lowered model to the search for tiles, and prices what that proposes.

use std::collections::HashSet;

use lowwater_onnx::{Node, Value, ValueId};
use lowwater_tiling::{Action, Block, Cost, Instruction, Network, Op, Part, Target, Tensor};

use super::rules::{rule, shape};
use crate::layout::Ports;
use crate::lowered::Lowered;
use crate::memory::ALIGNMENT;
use crate::native::call::Call;

/// Work is in multiplications. These are for starting a step, and for moving an element.
const STEP_WORK: u64 = 20_000;
const MOVE_WORK: u64 = 8;

/// Its tensors are the model's values.
pub(super) struct Described<'a> {
    pub lowered: &'a Lowered,
    /// The node of each operator.
    pub order: Vec<usize>,
    pub network: Network,
    prices: Vec<Price>,
}

/// What a part of an operator's output costs.
struct Price {
    weights: u64,
    /// For each element.
    work: u64,
    is_in_place: bool,
    workspace_bytes: u64,
    /// Whether its workspace is at most its output.
    is_spreading: bool,
    /// Whether it pads with a mirror image, which its part must be long enough for.
    is_reflecting: bool,
}

impl Price {
    fn new(lowered: &Lowered, index: usize) -> Self {
        let (node, kernel) = (&lowered.model.nodes[index], &lowered.operators[index].kernel);
        let (call, name) = (Call { model: &lowered.model, node }, node.standard_type());
        let is_product = name.starts_with("Conv") || name.starts_with("MatMul");
        let weights = call.input(1).map_or(0, |ty| ty.elements() * usize::from(is_product)) as u64;
        let columns = node.output(0).and_then(|id| lowered.model.values[id].ty.shape.last());
        let is_view = node.output(0).is_some_and(|id| lowered.owner(id) != id);
        Self {
            weights,
            work: MOVE_WORK + weights / columns.map_or(1, |&count| count.max(1)) as u64,
            is_in_place: is_view || kernel.in_place.iter().any(|&at| call.has(at)),
            workspace_bytes: kernel.workspace_bytes as u64,
            is_spreading: name == "ConvTranspose",
            is_reflecting: name == "Pad" && node.text("mode") == Ok(Some("reflect")),
        }
    }

    fn cost(&self, tensor: &Tensor, block: &Block) -> Cost {
        let bytes = block.elements() * tensor.element_bytes;
        Cost {
            work: STEP_WORK + MOVE_WORK * self.weights + self.work.saturating_mul(block.elements()),
            lasting_bytes: 0,
            workspace_bytes: self.workspace_bytes.min(if self.is_spreading {
                bytes
            } else {
                u64::MAX
            }),
            shared_bytes: if self.is_in_place { u64::MAX } else { 0 },
        }
    }
}

impl<'a> Described<'a> {
    pub fn new(lowered: &'a Lowered, ports: Ports) -> Self {
        let (model, order) = (&lowered.model, constants_first(lowered));
        let results = model.outputs.iter().map(|&(_, id)| id);
        let ends = results.clone().chain(model.inputs.iter().copied());
        let lent: HashSet<_> =
            ends.filter(|_| ports == Ports::Lent).map(|id| lowered.owner(id)).collect();
        let tensor = |(id, Value { ty, .. }): (ValueId, &Value)| {
            let owner = lowered.owner(id);
            let flat = || Tensor::new([1, 1, 1, ty.bytes() as i64], 1);
            Tensor {
                is_resident: lent.contains(&owner) || model.values[owner].constant.is_some(),
                ..shape(ty).map_or_else(flat, |it| Tensor::new(it, ty.element.bits() as u64 / 8))
            }
        };
        let tensors: Vec<_> = model.values.iter_enumerated().map(tensor).collect();
        let prices: Vec<_> = order.iter().map(|&index| Price::new(lowered, index)).collect();
        let op = |(&index, price): (&usize, &Price)| {
            let (node, is_native) = (&model.nodes[index], !lowered.operators[index].is_guest);
            let reads = node.reads().filter(|&id| model.values[id].constant.is_none());
            let writes: Vec<_> = node.outputs.iter().flatten().map(|id| id.index()).collect();
            let output = writes.first().map(|&at| &tensors[at]);
            Op {
                reads: reads.map(ValueId::index).collect(),
                writes,
                rule: is_native.then(|| rule(Call { model, node })).flatten(),
                cost: output.map(|it| price.cost(it, &Block::whole(it.shape))).unwrap_or_default(),
            }
        };
        let ops = order.iter().zip(&prices).map(op).collect();
        let (outputs, alignment) = (results.map(ValueId::index).collect(), ALIGNMENT as u64);
        let network = Network { tensors, ops, outputs, alignment, ..Network::default() };
        Self { lowered, order, network, prices }
    }

    /// The node that is this operator of the network.
    pub fn call(&self, op: usize) -> Call<'a> {
        Call { model: &self.lowered.model, node: &self.lowered.model.nodes[self.order[op]] }
    }
}

impl Target for &Described<'_> {
    fn cost(&mut self, instruction: &Instruction, parts: &[Part]) -> Option<Cost> {
        let Part { tensor, block } = &parts[instruction.write];
        let Action::Run { op, padding } = instruction.action else {
            return Some(Cost {
                work: STEP_WORK + MOVE_WORK * block.elements(),
                ..Cost::default()
            });
        };
        let (price, sizes) = (&self.prices[op], parts[instruction.reads[0]].block.shape());
        let is_short = padding
            .as_flattened()
            .chunks(2)
            .zip(sizes)
            .any(|(pads, size)| pads[0].max(pads[1]) >= size);
        (!(price.is_reflecting && is_short))
            .then(|| price.cost(&self.network.tensors[*tensor], block))
    }
}

/// The nodes in their order, but that those which read only constants come first, where they
/// divide no region.
fn constants_first(Lowered { model, .. }: &Lowered) -> Vec<usize> {
    const MAX_BYTES: usize = 1 << 16;
    let mut early = HashSet::new();
    let (first, rest): (Vec<_>, Vec<_>) = (0..model.nodes.len()).partition(|&index| {
        let node: &Node = &model.nodes[index];
        let outputs = || node.outputs.iter().flatten().copied();
        let is_early =
            node.reads().all(|id| model.values[id].constant.is_some() || early.contains(&id))
                && outputs().all(|id| model.values[id].ty.bytes() <= MAX_BYTES);
        early.extend(outputs().filter(|_| is_early));
        is_early
    });
    [first, rest].concat()
}
