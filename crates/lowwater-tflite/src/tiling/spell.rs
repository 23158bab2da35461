//! A script's instruction as a TFLite operator.

use lowwater_tiling::{Action, Instruction, Part, RANK};

use super::Tiler;
use super::rules::{CHANNELS, filter_axis};
use crate::write::{NewOperator, NewTensor};

pub(super) enum Operand {
    /// Of the script.
    Part(usize),
    Constant(NewTensor),
}

impl Tiler<'_> {
    /// The operator, whose operands are still to be numbered, and its inputs.
    pub(super) fn spell(
        &self,
        instruction: &Instruction,
        parts: &[Part],
    ) -> (NewOperator, Vec<Option<Operand>>) {
        let (read, written) = (&parts[instruction.reads[0]], &parts[instruction.write]);
        let missing = RANK - self.own_shape(written).len();
        let ints = |shape, values: &[i64]| {
            let values = values.iter().map(|&value| value as i32).collect();
            Some(Operand::Constant(NewTensor::Ints(shape, values)))
        };
        let list = |values: &[i64; RANK]| ints(vec![(RANK - missing) as u64], &values[missing..]);
        let pairs = |pairs: &[[i64; 2]; RANK]| {
            ints(vec![(RANK - missing) as u64, 2], pairs[missing..].as_flattened())
        };
        let mut inputs =
            Vec::from_iter(instruction.reads.iter().map(|&part| Some(Operand::Part(part))));
        let mut new =
            NewOperator { origin: None, builtin: ("", 0), is_padded: false, operands: None };
        match instruction.action {
            Action::Slice => {
                let begin = read.block.margins(&written.block).map(|[before, _]| before);
                inputs.extend([list(&begin), list(&written.block.shape())]);
                new.builtin = ("SLICE", 0);
            }
            Action::Pad => {
                inputs.push(pairs(&written.block.margins(&read.block)));
                new.builtin = ("PAD", 0);
            }
            Action::Join(axis) => new.builtin = ("CONCATENATION", axis - missing),
            Action::Run { op, padding } => {
                let main = &self.model.subgraphs[0];
                let old = &main.operators[self.order[op]];
                let span = written.block.0[CHANNELS];
                let channels = span.start as usize..span.end as usize;
                let is_split = span.size() < self.network.tensors[written.tensor].shape[CHANNELS];
                let filter_axis = filter_axis(old.builtin()).filter(|_| is_split);
                let constant = |(position, index): (usize, &Option<usize>)| {
                    Some(Operand::Constant(match filter_axis {
                        Some(axis) if position <= 2 => NewTensor::Channels(
                            (*index)?,
                            if position == 1 { axis } else { 0 },
                            channels.clone(),
                        ),
                        _ => NewTensor::Kept((*index)?),
                    }))
                };
                inputs.extend(
                    old.inputs.iter().enumerate().skip(instruction.reads.len()).map(constant),
                );
                match old.builtin() {
                    "PAD" | "PADV2" => inputs[1] = pairs(&padding),
                    "RESHAPE" => _ = inputs.splice(1.., [list(&written.block.shape())]),
                    _ => {}
                }
                // With no padding to add, a window of one tap does the same under either option.
                let is_point = self.network.ops[op]
                    .rule
                    .iter()
                    .all(|rule| rule.windows.iter().all(|it| it.reach == 1));
                new.origin = Some(self.order[op]);
                new.is_padded = old.is_padded && (is_point || padding != [[0; 2]; RANK]);
            }
        }
        (new, inputs)
    }

    /// A part's shape, in its tensor's rank.
    pub(super) fn own_shape(&self, part: &Part) -> Vec<u64> {
        let rank = self.model.subgraphs[0].tensors[part.tensor].shape.len();
        part.block.shape()[RANK - rank..].iter().map(|&size| size as u64).collect()
    }
}
