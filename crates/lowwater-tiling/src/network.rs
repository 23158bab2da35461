//! What a front end tells of its model.

use crate::{Block, Cost, RANK, Shape};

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

/// For each axis of an input, the output's axis that it follows. `None` is read whole.
pub type Axes = [Option<usize>; RANK];

/// Which part of its inputs an operator needs for a part of its output.
#[derive(Clone, Debug)]
pub struct Rule {
    /// One for each read.
    pub axes: Vec<Axes>,
    /// The output's axes along which it can make less than everything.
    pub can_cut: [bool; RANK],
    /// For each axis of the output, how it slides over the first read. Others are read in step.
    pub windows: [Window; RANK],
    /// How windows may pass the edge of that read.
    pub padding: Padding,
}

impl Rule {
    /// The rule of an operator without windows.
    pub fn new(axes: Vec<Axes>, can_cut: [bool; RANK]) -> Self {
        Self { axes, can_cut, windows: [Window::POINT; RANK], padding: Padding::Any }
    }
}

/// Output `n` reads `reach` positions, from `n * stride - before`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// From the first tap to the last, with dilation.
    pub reach: i64,
    /// 1 or more.
    pub stride: i64,
    /// The padding before position 0.
    pub before: i64,
}

impl Window {
    /// Reads only its own position.
    pub const POINT: Self = Self { reach: 1, stride: 1, before: 0 };
}

/// The padding that an operator can apply itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding {
    /// Any amount on each side.
    Any,
    /// None, or TensorFlow's `SAME` along every axis at once.
    Same {
        /// Whether its padding acts as zeros, so that a padded copy of the input can stand for it.
        is_zeros: bool,
    },
}
