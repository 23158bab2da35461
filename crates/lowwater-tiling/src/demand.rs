//! Works back from a part of an operator's output to the parts of its inputs: the halos.

use crate::{Axes, Block, Edges, Network, Op, Padding, RANK, Rule, Span, Window};

/// One run of an operator.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    /// What it writes. That may be more than was asked for, and the rest is spoilt.
    pub output: Block,
    /// What it needs of its first input.
    pub input: Block,
    /// That, with the padding that its windows cover.
    pub covered: Block,
    /// Whether it reads a copy with that padding, and so adds none itself.
    pub reads_padded_copy: bool,
}

impl Demand {
    /// `None` if `wanted` lies wholly in padding.
    pub fn new(network: &Network, op: &Op, wanted: Block, edges: Edges) -> Option<Self> {
        let rule = op.rule.as_ref()?;
        let (input, output) = (network.whole(*op.reads.first()?), network.whole(op.writes[0]));
        let cover = |part: &Block| {
            Block(std::array::from_fn(|axis| {
                let Some(along) = rule.axes[0][axis] else { return input.0[axis] };
                let mut span = rule.windows[along].cover(part.0[along]);
                // Leaving out the few positions that no window reaches would cost a slice.
                if part.0[along] == output.0[along] {
                    span.end = span.end.max(input.0[axis].end);
                }
                span
            }))
        };
        if rule.factors != [1; RANK] {
            return enlarging(rule, wanted, &input);
        }
        let covered = cover(&wanted);
        let exact = Self {
            output: wanted,
            input: covered.common(&input)?,
            covered,
            reads_padded_copy: false,
        };
        let Padding::Same { is_zeros } = rule.padding else { return Some(exact) };
        if exact.input == covered {
            return Some(exact);
        }
        let (wide_input, wide_output) = widen(rule, &exact, &input);
        let prefers_copy = match edges {
            Edges::Padded => true,
            Edges::Cropped => false,
            Edges::CroppedIfStrided => rule.windows.iter().all(|window| window.stride == 1),
        };
        Some(if is_zeros && prefers_copy && wide_output != wanted {
            Self { reads_padded_copy: true, ..exact }
        } else {
            Self { output: wide_output, input: wide_input, covered: cover(&wide_output), ..exact }
        })
    }

    /// What it needs of another input, of which `whole` is all.
    pub fn in_step(&self, axes: &Axes, whole: &Block) -> Block {
        Block(std::array::from_fn(|axis| axes[axis].map_or(whole.0[axis], |on| self.output.0[on])))
    }
}

/// The input around what is `wanted`, and all that comes of it.
fn enlarging(rule: &Rule, wanted: Block, whole: &Block) -> Option<Demand> {
    let (mut input, mut output) = (*whole, wanted);
    for axis in 0..RANK {
        let Some(along) = rule.axes[0][axis] else { continue };
        let (Span { start, end }, factor) = (wanted.0[along], rule.factors[along]);
        let windows = Span { start: start / factor, end: (end - 1) / factor + 1 };
        input.0[axis] = rule.windows[along].cover(windows);
        input = input.common(whole)?;
        let Span { start, end } = input.0[axis];
        output.0[along] = Span { start: start * factor, end: end * factor };
    }
    Some(Demand { output, input, covered: input, reads_padded_copy: false })
}

impl Window {
    fn cover(self, outputs: Span) -> Span {
        let start = |output| output * self.stride - self.before;
        Span { start: start(outputs.start), end: start(outputs.end - 1) + self.reach }
    }
}

/// The least input around `exact`'s that `SAME` pads just as it pads the whole, and its output.
/// That padding depends only on the size modulo the stride.
fn widen(rule: &Rule, exact: &Demand, whole: &Block) -> (Block, Block) {
    let (mut input, mut output) = (exact.input, exact.output);
    for axis in 0..RANK {
        let Some(along) = rule.axes[0][axis] else { continue };
        let (Span { start, end }, stride) = (input.0[axis], rule.windows[along].stride);
        let end = end + (whole.0[axis].end - end) % stride;
        input.0[axis] = Span { start: start - start % stride, end };
        output.0[along] = Span { start: start / stride, end: (end + stride - 1) / stride };
    }
    (input, output)
}
