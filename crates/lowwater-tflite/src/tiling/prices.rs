//! What an operator costs the interpreter, for the search.

use lowwater_tiling::{Action, Cost, Instruction, Part, RANK, Shape, Target};
use rustc_hash::FxHashMap;

use super::Tiler;
use super::spell::Operand;
use crate::interpreter::{operator_bytes, tensor_bytes};
use crate::kernels::{Call, Overlap};
use crate::model::{ALIGNMENT, Operator, Storage, Tensor};
use crate::write::NewTensor;
use crate::{Device, Kernels};

/// Far more than a microcontroller does in a day, and little enough to add up.
const MAX_WORK: u64 = 1 << 48;

pub(super) fn cost(call: Call, device: Device, sharing: Kernels) -> Cost {
    let (builds, word) = (&device.budgeted(), device.word_size);
    let records = builds.iter().map(|&build| operator_bytes(call, build, word)).max().unwrap_or(0);
    let written = call.output().map_or(0, Tensor::padded_bytes);
    let shared = call.overlaps(sharing).into_iter().map(|(_, overlap)| match overlap {
        Overlap::InPlace | Overlap::Around(_) => written,
        Overlap::Lead(lead) => written.saturating_sub(lead.next_multiple_of(ALIGNMENT)),
    });
    Cost {
        work: call.work().min(MAX_WORK),
        lasting_bytes: records + tensor_bytes(word),
        workspace_bytes: call.scratch_bytes(builds),
        shared_bytes: shared.max().unwrap_or(0),
    }
}

/// All on which an instruction's cost depends: its kind, its tensor, whether it pads, and the
/// shapes of its first input and its output.
type Key = (std::mem::Discriminant<Action>, usize, bool, Shape, Shape);

pub(super) struct Prices<'a> {
    tiler: &'a Tiler<'a>,
    known: FxHashMap<Key, Option<Cost>>,
}

impl<'a> Prices<'a> {
    pub fn new(tiler: &'a Tiler<'a>) -> Self {
        Self { tiler, known: FxHashMap::default() }
    }
}

impl Target for Prices<'_> {
    fn cost(&mut self, instruction: &Instruction, parts: &[Part]) -> Option<Cost> {
        let (read, written) = (&parts[instruction.reads[0]], &parts[instruction.write]);
        let pads =
            matches!(instruction.action, Action::Run { padding, .. } if padding != [[0; 2]; RANK]);
        let kind = std::mem::discriminant(&instruction.action);
        let key = (kind, written.tensor, pads, read.block.shape(), written.block.shape());
        *self.known.entry(key).or_insert_with(|| price(self.tiler, instruction, parts))
    }
}

/// Makes the operator that the file would hold, so that the kernels' own rules apply to it.
fn price(tiler: &Tiler, instruction: &Instruction, parts: &[Part]) -> Option<Cost> {
    let main = &tiler.model.subgraphs[0];
    // Padding for a wide dilation can pass what a file may hold.
    let written = &parts[instruction.write];
    i32::try_from(
        written.block.elements().saturating_mul(main.tensors[written.tensor].element.bytes()),
    )
    .ok()?;
    let (new, operands) = tiler.spell(instruction, parts);
    let like = |old: usize, shape| Tensor { name: String::new(), shape, ..main.tensors[old] };
    let part = |part: &Part| like(part.tensor, tiler.own_shape(part));
    let (mut tensors, mut inputs, mut added) = (vec![part(written)], Vec::new(), 0);
    for operand in operands {
        let tensor = operand.and_then(|operand| match operand {
            Operand::Part(index) => Some(Tensor { storage: Storage::Arena, ..part(&parts[index]) }),
            Operand::Constant(NewTensor::Kept(old)) => Some(main.tensors[old].clone()),
            Operand::Constant(NewTensor::Channels(old, axis, channels)) => {
                let mut piece = main.tensors[old].clone();
                piece.shape[axis] = channels.len() as u64;
                piece.scales = &piece.scales[..piece.scales.len().min(4 * channels.len())];
                added += 2;
                Some(piece)
            }
            // About half of such lists are new, since equal ones are shared.
            Operand::Constant(_) => {
                added += 1;
                None
            }
        });
        inputs.push(tensor.is_some().then_some(tensors.len()));
        tensors.extend(tensor);
    }
    let mut operator = Operator {
        inputs,
        outputs: vec![0],
        is_padded: new.is_padded,
        ..main.operators[new.origin.unwrap_or(0)].clone()
    };
    if new.origin.is_none() {
        (operator.kind, operator.is_custom, operator.options) = (new.builtin.0.into(), false, None);
    }
    let call = Call { operator: &operator, tensors: &tensors };
    let old =
        new.origin.map(|index| Call { operator: &main.operators[index], tensors: &main.tensors });
    if old.is_some_and(|old| changes_kernel(old, call)) {
        return None;
    }
    let cost = cost(call, tiler.device, tiler.sharing);
    let lasting_bytes = cost.lasting_bytes + added * tensor_bytes(tiler.device.word_size) / 2;
    Some(Cost { lasting_bytes, ..cost })
}

/// Whether a part of an operator would not behave as the whole does.
fn changes_kernel(whole: Call, part: Call) -> bool {
    let units =
        |call: Call| call.input(0).map(|it| it.shape.iter().filter(|&&size| size == 1).count());
    let is_by_channel = |call: Call| call.input(1).is_some_and(|it| it.scale_count() > 1);
    match whole.operator.builtin() {
        // It may drop every axis of size 1.
        "SQUEEZE" => units(whole) != units(part),
        // With a single scale it rounds its multiplier in another way.
        "FULLY_CONNECTED" => is_by_channel(whole) != is_by_channel(part),
        _ => part.fails_on_helium() && !whole.fails_on_helium(),
    }
}
