//! Proves that a script computes its region's output. It shares no arithmetic with the writer of
//! scripts: that works back from a tile, and this goes forward from the inputs.

use std::ops::Range;

use crate::{Action, Block, Instruction, Network, Padding, Part, RANK, Rule, Script, Span, Window};

/// An instruction that would not give the values that its part stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("instruction {instruction} of a tiled region {cause}")]
pub struct Fault {
    /// Its position.
    pub instruction: usize,
    /// What is wrong.
    pub cause: &'static str,
}

type Checked<T> = Result<T, &'static str>;

fn require(holds: bool, cause: &'static str) -> Checked<()> {
    if holds { Ok(()) } else { Err(cause) }
}

impl Script {
    /// Follows which block of each part holds the right values, to the end of `ops`.
    pub fn check(&self, network: &Network, ops: Range<usize>) -> Result<(), Fault> {
        let output = network.ops[ops.clone()].last().and_then(|op| op.writes.first());
        self.check_tile(
            network,
            ops,
            output.map_or(Block::whole([0; RANK]), |&it| network.whole(it)),
        )
    }

    /// The same, for a script that makes one `tile` of their output.
    pub fn check_tile(
        &self,
        network: &Network,
        ops: Range<usize>,
        tile: Block,
    ) -> Result<(), Fault> {
        let ops = &network.ops[ops];
        let given = |&Part { tensor, block }: &Part| {
            let is_made = ops.iter().any(|op| op.writes.contains(&tensor));
            (block == network.whole(tensor) && !is_made).then_some(block)
        };
        let mut sound = Vec::from_iter(self.parts.iter().map(given));
        for (position, instruction) in self.instructions.iter().enumerate() {
            let made = self.follow(network, instruction, &sound);
            sound[instruction.write] =
                Some(made.map_err(|cause| Fault { instruction: position, cause })?);
        }
        let is_whole = self.instructions.last().zip(ops.last()).is_some_and(|(instruction, op)| {
            let Part { tensor, block } = self.parts[instruction.write];
            op.writes == [tensor] && block == tile && sound[instruction.write] == Some(block)
        });
        let instruction = self.instructions.len().saturating_sub(1);
        require(is_whole, "does not give the whole output")
            .map_err(|cause| Fault { instruction, cause })
    }

    /// The block of the instruction's part that is right.
    fn follow(
        &self,
        network: &Network,
        instruction: &Instruction,
        sound: &[Option<Block>],
    ) -> Checked<Block> {
        let read = |&part: &usize| Some((self.parts[part], sound[part]?));
        let reads: Option<Vec<_>> = instruction.reads.iter().map(read).collect();
        let reads = reads.filter(|reads| !reads.is_empty()).ok_or("reads what is not made yet")?;
        let (Part { tensor, block }, (first, first_sound)) =
            (self.parts[instruction.write], reads[0]);
        let is_copy = reads.iter().all(|(part, _)| part.tensor == tensor);
        let is_exact = reads.iter().all(|(part, sound)| part.block == *sound);
        let is_right = match instruction.action {
            Action::Run { op, padding } => {
                let op = &network.ops[op];
                let tensors = reads.iter().map(|(part, _)| &part.tensor);
                require(op.writes == [tensor] && tensors.eq(&op.reads), "has the wrong tensors")?;
                let rule = op.rule.as_ref().ok_or("runs an operator without a rule")?;
                return run(network, rule, &reads, padding, self.parts[instruction.write]);
            }
            Action::Slice => first_sound.common(&block) == Some(block),
            Action::Pad => is_exact && network.whole(tensor).common(&block) == Some(first.block),
            Action::Join(axis) => {
                let mut joined = first.block;
                let is_next = |(part, _): &(Part, Block)| {
                    let mut next = joined;
                    next.0[axis] = Span { start: joined.0[axis].end, end: part.block.0[axis].end };
                    joined.0[axis].end = next.0[axis].end;
                    part.block == next
                };
                is_exact && reads[1..].iter().all(is_next) && joined == block
            }
        };
        require(is_copy && is_right, "copies values that are not those of its part").map(|()| block)
    }
}

fn run(
    network: &Network,
    rule: &Rule,
    reads: &[(Part, Block)],
    padding: [[i64; 2]; RANK],
    made: Part,
) -> Checked<Block> {
    let whole = network.whole(made.tensor);
    let is_allowed = |axis: usize| rule.can_cut[axis] || made.block.0[axis] == whole.0[axis];
    require((0..RANK).all(is_allowed), "cuts an axis that cannot be cut")?;
    let mut right = made.block.common(&whole).ok_or("lies outside its tensor")?;
    for (position, ((part, sound), axes)) in reads.iter().zip(&rule.axes).enumerate() {
        let whole = network.whole(part.tensor);
        let takes_zeros = position == 0 && rule.padding == Padding::Same { is_zeros: true };
        require(takes_zeros || whole.hull(&part.block) == whole, "reads zeros as its padding")?;
        for axis in 0..RANK {
            let (held, sound, whole) = (part.block.0[axis], sound.0[axis], whole.0[axis]);
            let Some(along) = axes[axis] else {
                require(held == whole && sound == whole, "lacks an axis that it reads whole")?;
                continue;
            };
            let (Window { reach, stride, before }, [left, after]) = if position == 0 {
                (rule.windows[along], padding[axis])
            } else {
                (Window::POINT, [0, 0])
            };
            if position == 0 && rule.padding != Padding::Any && padding != [[0; 2]; RANK] {
                let same = (reach - 1 - (held.size() - 1) % stride).max(0);
                require(
                    [left, after] == [same / 2, same - same / 2],
                    "has padding other than SAME",
                )?;
            }
            let (outputs, factor) = (made.block.0[along], rule.factors[along]);
            let is_aligned = if factor > 1 {
                let enlarged = Span { start: held.start * factor, end: held.end * factor };
                (position, stride, left, after) == (0, 1, 0, 0) && outputs == enlarged
            } else {
                let count = (left + held.size() + after - reach).div_euclid(stride) + 1;
                outputs.start * stride - before == held.start - left && count == outputs.size()
            };
            require(is_aligned, "does not line up with its input")?;
            // An output is spoilt if its window passes the sound block inside the tensor.
            let right = &mut right.0[along];
            if sound.start > whole.start {
                right.start = right
                    .start
                    .max((sound.start + before + stride - 1).div_euclid(stride) * factor);
            }
            if sound.end < whole.end {
                right.end =
                    right.end.min(((sound.end + before - reach).div_euclid(stride) + 1) * factor);
            }
        }
    }
    Ok(right)
}
