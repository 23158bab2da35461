//! Boxes of a tensor's elements.

/// Every tensor has this many axes. One of lower rank gets leading axes of size 1.
pub const RANK: usize = 4;

/// The size along each axis, outermost first.
pub type Shape = [i64; RANK];

/// A half-open range along one axis. In a padded part it reaches outside the tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first position.
    pub start: i64,
    /// One past the last.
    pub end: i64,
}

impl Span {
    /// The number of positions.
    pub fn size(self) -> i64 {
        self.end - self.start
    }
}

/// A span along each axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block(pub [Span; RANK]);

impl Block {
    /// All of a tensor.
    pub fn whole(shape: Shape) -> Self {
        Self(shape.map(|end| Span { start: 0, end }))
    }

    /// Its sizes.
    pub fn shape(&self) -> Shape {
        self.0.map(Span::size)
    }

    /// Their product.
    pub fn elements(&self) -> u64 {
        self.0.iter().fold(1, |product, span| product.saturating_mul(span.size() as u64))
    }

    /// How far it reaches past `inner`, before and after, along each axis.
    pub fn margins(&self, inner: &Self) -> [[i64; 2]; RANK] {
        std::array::from_fn(|axis| {
            let (outer, inner) = (self.0[axis], inner.0[axis]);
            [(inner.start - outer.start).max(0), (outer.end - inner.end).max(0)]
        })
    }

    /// The least block that holds both.
    pub(crate) fn hull(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|axis| Span {
            start: self.0[axis].start.min(other.0[axis].start),
            end: self.0[axis].end.max(other.0[axis].end),
        }))
    }

    /// What lies in both, if anything does.
    pub(crate) fn common(&self, other: &Self) -> Option<Self> {
        let spans = std::array::from_fn(|axis| Span {
            start: self.0[axis].start.max(other.0[axis].start),
            end: self.0[axis].end.min(other.0[axis].end),
        });
        spans.iter().all(|span| span.size() > 0).then_some(Self(spans))
    }

    /// The one axis along which the two differ, if they differ along exactly one.
    pub(crate) fn only_difference(&self, other: &Self) -> Option<usize> {
        let mut axes = (0..RANK).filter(|&axis| self.0[axis] != other.0[axis]);
        axes.next().filter(|_| axes.next().is_none())
    }
}
