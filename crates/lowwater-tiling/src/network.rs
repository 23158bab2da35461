//! What a front end tells of its model.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Block, Cost, Rule, Shape};

/// Operators in the order in which they run, and their tensors. All refer to tensors by index.
#[derive(Clone, Debug)]
pub struct Network {
    /// One that no operator writes is there from the start.
    pub tensors: Vec<Tensor>,
    /// A region is a run of these, so a branch's operators should stand together.
    pub ops: Vec<Op>,
    /// The tensors that are needed at the end.
    pub outputs: Vec<usize>,
    /// Sizes in bytes round up to a multiple of this.
    pub alignment: u64,
    /// The most parts that one join may take, 2 or more.
    pub most_joined: usize,
    /// Whether parts can be made where they will lie in their join, if it holds them end to end.
    pub joins_in_place: bool,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            tensors: Vec::new(),
            ops: Vec::new(),
            outputs: Vec::new(),
            alignment: 1,
            most_joined: usize::MAX,
            joins_in_place: false,
        }
    }
}

impl Network {
    pub(crate) fn whole(&self, tensor: usize) -> Block {
        Block::whole(self.tensors[tensor].shape)
    }

    /// If a cut along `axis` of the run's output reaches every operator, each of those with its
    /// rule and the axis of its own output that is cut.
    pub(crate) fn follow(
        &self,
        run: &Range<usize>,
        axis: usize,
    ) -> Option<Vec<(&Op, &Rule, usize)>> {
        let ops = &self.ops[run.clone()];
        let output = Some(ops.last()?.writes[0]).filter(|&it| self.tensors[it].shape[axis] > 1)?;
        let mut cuts = BTreeMap::from([(output, axis)]);
        let reached = ops.iter().rev().map(|op| {
            let (rule, &along) = op.rule.as_ref().zip(cuts.get(&op.writes[0]))?;
            for (&read, axes) in op.reads.iter().zip(&rule.axes) {
                cuts.extend(axes.iter().position(|&it| it == Some(along)).map(|it| (read, it)));
            }
            rule.can_cut[along].then_some((op, rule, along))
        });
        reached.collect()
    }

    pub(crate) fn bytes(&self, tensor: usize, block: &Block) -> u64 {
        if self.tensors[tensor].is_resident && *block == self.whole(tensor) {
            return 0;
        }
        (block.elements() * self.tensors[tensor].element_bytes).next_multiple_of(self.alignment)
    }
}

/// An array of at most 2^40 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    /// Any shape of the right size will do, unless an operator with a rule touches the tensor.
    pub shape: Shape,
    /// The size of one element.
    pub element_bytes: u64,
    /// Whether it lies outside the arena, as a constant does. Its parts do not.
    pub is_resident: bool,
    /// Whether the target can slice, pad and join tensors of its type.
    pub can_copy: bool,
}

impl Tensor {
    /// One in the arena, which can be copied.
    pub fn new(shape: Shape, element_bytes: u64) -> Self {
        Self { shape, element_bytes, is_resident: false, can_copy: true }
    }
}

/// An operator.
#[derive(Clone, Debug, Default)]
pub struct Op {
    /// Weights that the front end cuts by itself are left out.
    pub reads: Vec<usize>,
    /// Exactly one, if it has a rule.
    pub writes: Vec<usize>,
    /// How it makes a part of its output. Only an operator without side effects has one.
    pub rule: Option<Rule>,
    /// What running it whole costs.
    pub cost: Cost,
}
