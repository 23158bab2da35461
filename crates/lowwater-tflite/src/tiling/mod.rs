//! Tiles the main subgraph with stock operators. `lowwater-tiling` chooses the tiles.

mod prices;
mod rules;
mod spell;

use std::collections::{BTreeMap, BTreeSet};

use lowwater_tiling::{Network, Op, Region, Script, Tensor, Tiling};
use rustc_hash::FxHashMap;

use crate::kernels::{Call, MOST_JOINED};
use crate::model::{self, ALIGNMENT, Model, Storage};
use crate::write::{Edit, NewOperator, NewTensor};
use crate::{Device, Kernels, TfliteError};
use spell::Operand;

pub(crate) struct Tiler<'a> {
    model: &'a Model<'a>,
    device: Device,
    sharing: Kernels,
    /// For each of the network's operators, its index in the file.
    pub order: Vec<usize>,
    network: Network,
}

impl<'a> Tiler<'a> {
    /// Counts on the overlap that `sharing` allows, and on the scratch buffers of `device`.
    pub fn new(model: &'a Model<'a>, order: &[usize], device: Device, sharing: Kernels) -> Self {
        let main = &model.subgraphs[0];
        let mut readers = BTreeMap::new();
        for call in model.calls() {
            for &input in call.operator.inputs.iter().flatten() {
                *readers.entry(call.tensors[input].data.position).or_insert(0) += 1;
            }
        }
        let op = |&index: &usize| {
            let call = Call { operator: &main.operators[index], tensors: &main.tensors };
            let rule = rules::rule(call, |weights| readers[&weights.data.position] == 1);
            let count = rule.as_ref().map_or(usize::MAX, |rule| rule.axes.len());
            Op {
                reads: call.operator.inputs.iter().take(count).flatten().copied().collect(),
                writes: call.operator.outputs.clone(),
                rule,
                cost: prices::cost(call, device, sharing),
            }
        };
        let tensor = |tensor: &model::Tensor| Tensor {
            shape: rules::shape(tensor).unwrap_or([1, 1, 1, tensor.elements() as i64]),
            element_bytes: tensor.element.bytes(),
            is_resident: tensor.storage != Storage::Arena,
            can_copy: rules::can_copy(tensor),
        };
        let network = Network {
            tensors: main.tensors.iter().map(tensor).collect(),
            ops: order.iter().map(op).collect(),
            outputs: main.outputs.clone(),
            alignment: ALIGNMENT,
            most_joined: MOST_JOINED,
            joins_in_place: sharing != Kernels::Any,
        };
        Self { model, device, sharing, order: order.to_vec(), network }
    }

    pub fn search(&self, effort: f64) -> Vec<Tiling> {
        lowwater_tiling::search(&self.network, &mut prices::Prices::new(self), effort)
    }

    pub fn edit(&self, regions: &[Region]) -> Result<Edit, TfliteError> {
        let kept = |range: &[usize]| Vec::from_iter(range.iter().copied().map(NewOperator::kept));
        let mut edit = Edit { operators: Vec::new(), ..Edit::new(self.model) };
        let (mut constants, mut done) = (FxHashMap::default(), 0);
        for region in regions {
            edit.operators.extend(kept(&self.order[done..region.ops.start]));
            let script = Script::new(&self.network, region).expect("the search has tried it");
            let checked = script.check(&self.network, region.ops.clone());
            checked.map_err(|fault| TfliteError::Refused(fault.to_string()))?;
            self.append(&script, &mut edit, &mut constants);
            done = region.ops.end;
        }
        edit.operators.extend(kept(&self.order[done..]));
        self.fill_freed_indices(&mut edit);
        Ok(edit)
    }

    fn append(
        &self,
        script: &Script,
        edit: &mut Edit,
        constants: &mut FxHashMap<NewTensor, usize>,
    ) {
        let mut indices = Vec::from_iter(script.parts.iter().map(|part| part.tensor));
        for (position, instruction) in script.instructions.iter().enumerate() {
            let (mut operator, operands) = self.spell(instruction, &script.parts);
            let mut add = |tensor| {
                edit.tensors.push(tensor);
                edit.tensors.len() - 1
            };
            if position + 1 < script.instructions.len() {
                let part = &script.parts[instruction.write];
                indices[instruction.write] =
                    add(NewTensor::Part(part.tensor, self.own_shape(part)));
            }
            let mut index = |operand| match operand {
                Operand::Part(part) => indices[part],
                Operand::Constant(NewTensor::Kept(index)) => index,
                Operand::Constant(new) => {
                    *constants.entry(new).or_insert_with_key(|new| add(new.clone()))
                }
            };
            let inputs = operands.into_iter().map(|operand| operand.map(&mut index)).collect();
            operator.operands = Some((inputs, indices[instruction.write]));
            edit.operators.push(operator);
        }
    }

    /// The interpreter keeps a record of every tensor, and finds room even for one that nothing
    /// uses. So the last new tensors take the indices of those that tiling has replaced.
    fn fill_freed_indices(&self, edit: &mut Edit) {
        let main = &self.model.subgraphs[0];
        let operands = |index: usize| {
            let operator = &main.operators[index];
            operator.inputs.iter().flatten().chain(&operator.outputs).copied()
        };
        let mut freed = BTreeSet::from_iter((0..main.operators.len()).flat_map(operands));
        let mut used = [&main.inputs[..], &main.outputs].concat();
        for operator in &edit.operators {
            match &operator.operands {
                Some((inputs, output)) => used.extend(inputs.iter().flatten().chain([output])),
                None => used.extend(operator.origin.into_iter().flat_map(operands)),
            }
        }
        used.iter().for_each(|index| _ = freed.remove(index));
        let mut freed = Vec::from_iter(freed);
        freed.sort_by_key(|&index| main.tensors[index].storage != Storage::Arena);
        let mut moved = BTreeMap::new();
        for index in freed.into_iter().take(edit.tensors.len() - main.tensors.len()) {
            edit.tensors.swap_remove(index);
            moved.insert(edit.tensors.len(), index);
        }
        for (inputs, output) in edit.operators.iter_mut().flat_map(|it| &mut it.operands) {
            for index in inputs.iter_mut().flatten().chain([output]) {
                *index = moved.get(index).copied().unwrap_or(*index);
            }
        }
    }
}
