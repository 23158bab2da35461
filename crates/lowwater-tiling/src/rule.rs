//! Which part of its inputs an operator needs for a part of its output.

use crate::{RANK, Shape};

/// For each axis of an input, the output's axis that it follows. `None` is read whole.
pub type Axes = [Option<usize>; RANK];

/// Each axis follows its own.
pub const IN_STEP: Axes = [Some(0), Some(1), Some(2), Some(3)];

/// How an operator makes a part of its output.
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
    /// For each axis of the output, the positions that each window makes. Where that is over 1, the
    /// operator enlarges all that it is given, and spoils what its windows lack.
    pub factors: Shape,
}

impl Rule {
    /// The rule of an operator without windows.
    pub fn new(axes: Vec<Axes>, can_cut: [bool; RANK]) -> Self {
        Self {
            axes,
            can_cut,
            windows: [Window::POINT; RANK],
            padding: Padding::Any,
            factors: [1; RANK],
        }
    }

    /// The rule of inputs that are broadcast to the shape `to`, or else `joined` along an axis.
    pub fn broadcasting(inputs: &[Shape], to: Shape, joined: Option<usize>) -> Option<Self> {
        let axes = |from: &Shape| {
            let is_whole =
                |axis: usize| Some(axis) == joined || from[axis] == 1 && joined.is_none();
            (0..RANK)
                .all(|axis| is_whole(axis) || from[axis] == to[axis])
                .then(|| IN_STEP.map(|axis| axis.filter(|&axis| !is_whole(axis))))
        };
        let axes: Vec<Axes> = inputs.iter().map(axes).collect::<Option<_>>()?;
        let can_cut = IN_STEP.map(|axis| axes.iter().any(|of_read| of_read.contains(&axis)));
        Some(Self::new(axes, can_cut))
    }

    /// An axis survives a reshape if it has the same size, and as many elements lie outside it.
    pub fn reshaping(from: Shape, to: Shape) -> Option<Self> {
        let place =
            |shape: Shape, axis: usize| (shape[..axis].iter().product::<i64>(), shape[axis]);
        let same =
            |axis| (0..RANK).find(|&along| from[axis] > 1 && place(to, along) == place(from, axis));
        Self::following(std::array::from_fn(same), from, to)
            .filter(|_| from.iter().product::<i64>() == to.iter().product::<i64>())
    }

    /// The rule of one input whose axes that follow the output's have their sizes.
    pub fn following(axes: Axes, from: Shape, to: Shape) -> Option<Self> {
        let is_sound =
            axes.iter().zip(from).all(|(along, size)| along.is_none_or(|along| to[along] == size));
        is_sound.then(|| Self::new(vec![axes], IN_STEP.map(|along| axes.contains(&along))))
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
