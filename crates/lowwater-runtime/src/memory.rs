//! The arena, and one step's access to it. All aliasing of its bytes is decided here.

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::slice;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use lowwater_kernels::Short;
use memmap2::MmapMut;

use crate::RuntimeError;
use crate::allowance::Allowance;
use crate::weights::Constant;

/// A cache line, and the widest vector.
pub(crate) const ALIGNMENT: usize = 64;

/// Zeroed, aligned bytes, which take no memory until they are written.
pub(crate) fn reserve(bytes: usize, purpose: &str) -> Result<MmapMut, RuntimeError> {
    let action = || format!("reserve {bytes} bytes for {purpose}");
    let block = MmapMut::map_anon(bytes);
    block.map_err(|cause| RuntimeError::System { action: action(), cause })
}

/// Some bytes of one of a run's blocks. Block 0 is the arena.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub block: usize,
    pub range: Range<usize>,
}

/// Where a tensor's bytes are.
#[derive(Clone)]
pub(crate) enum Place {
    Variable(Span),
    Constant(Arc<Constant>),
}

/// Where a step's tensors are, by the node's positions.
#[derive(Default)]
pub(crate) struct Places {
    pub inputs: Vec<Option<Place>>,
    pub outputs: Vec<Option<Span>>,
    pub workspace: Span,
}

fn overlap(first: &Span, second: &Span) -> bool {
    let (a, b) = (&first.range, &second.range);
    first.block == second.block && a.start.max(b.start) < a.end.min(b.end)
}

impl Places {
    pub fn reads(&self) -> impl Iterator<Item = &Span> {
        self.inputs.iter().flatten().filter_map(|place| match place {
            Place::Variable(span) => Some(span),
            Place::Constant(_) => None,
        })
    }

    pub fn writes(&self) -> impl Iterator<Item = &Span> {
        self.outputs.iter().flatten().chain([&self.workspace])
    }

    /// Whether either step writes bytes that the other uses.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let disturbs = |writer: &Self, user: &Self| {
            writer.writes().any(|w| user.reads().chain(user.writes()).any(|used| overlap(w, used)))
        };
        disturbs(self, other) || disturbs(other, self)
    }
}

/// Bytes that are lent to a run.
pub(crate) struct Block<'a> {
    start: *mut u8,
    len: usize,
    is_writable: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Block<'a> {
    pub fn readable(bytes: &'a [u8]) -> Self {
        let start = bytes.as_ptr().cast_mut();
        Self { start, len: bytes.len(), is_writable: false, borrow: PhantomData }
    }

    pub fn writable(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), is_writable: true, borrow: PhantomData }
    }
}

/// The memory of a run, which several threads use at once.
pub(crate) struct Memory<'a> {
    pub blocks: &'a [Block<'a>],
    /// For kernels that allocate.
    pub allowance: &'a Allowance,
}

// SAFETY: the blocks are reached only through `operands`, whose caller rules out races.
unsafe impl Sync for Memory<'_> {}

impl Memory<'_> {
    /// # Safety
    ///
    /// While the result or a slice from it lives, no other may for places that conflict.
    pub unsafe fn operands<'s>(&'s self, places: &'s Places) -> Operands<'s> {
        Operands { memory: self, places }
    }

    fn source(&self, Span { block, range }: &Span) -> *const u8 {
        let block = &self.blocks[*block];
        assert!(range.start <= range.end && range.end <= block.len);
        // An empty slice may have any address, and must still suit any element.
        if range.is_empty() {
            std::ptr::dangling::<u128>().cast()
        } else {
            block.start.wrapping_add(range.start)
        }
    }

    fn target(&self, span: &Span) -> *mut u8 {
        assert!(self.blocks[span.block].is_writable);
        self.source(span).cast_mut()
    }
}

/// One step's tensors. It lends one output at a time, and no input that an output overlaps.
pub(crate) struct Operands<'a> {
    memory: &'a Memory<'a>,
    places: &'a Places,
}

/// Operands that can only be read.
pub(crate) struct Reader<'a>(Operands<'a>);

impl<'a> Deref for Reader<'a> {
    type Target = Operands<'a>;

    fn deref(&self) -> &Operands<'a> {
        &self.0
    }
}

impl<'a> Operands<'a> {
    fn place(&self, position: usize) -> Option<&'a Place> {
        self.places.inputs.get(position)?.as_ref()
    }

    fn target(&self, position: usize) -> &'a Span {
        self.places.outputs[position].as_ref().expect("a kernel writes only outputs that it has")
    }

    /// A handle that can go on reading inputs while an output is lent.
    pub fn reader(&self) -> Reader<'a> {
        Reader(Self { ..*self })
    }

    pub fn allowance(&self) -> &'a Allowance {
        self.memory.allowance
    }

    pub fn input<T: Pod>(&self, position: usize) -> &'a [T] {
        self.optional(position).expect("a kernel reads only inputs that it has")
    }

    pub fn optional<T: Pod>(&self, position: usize) -> Option<&'a [T]> {
        Some(cast_slice(match self.place(position)? {
            Place::Constant(constant) => constant,
            Place::Variable(span) => {
                assert!(!self.places.writes().any(|written| overlap(written, span)));
                // SAFETY: it is in bounds, and neither this step nor one beside it writes there.
                unsafe { slice::from_raw_parts(self.memory.source(span), span.range.len()) }
            }
        }))
    }

    /// What a constant input of float32 has been narrowed to.
    pub fn short(&self, position: usize) -> Option<Short> {
        match self.place(position)? {
            Place::Constant(constant) => constant.short,
            Place::Variable(_) => None,
        }
    }

    /// An input, unless it is omitted or the first output lies exactly over it.
    pub fn apart<T: Pod>(&self, position: usize) -> Option<&'a [T]> {
        match self.place(position)? {
            Place::Variable(span) if span == self.target(0) => None,
            _ => self.optional(position),
        }
    }

    pub fn has_output(&self, position: usize) -> bool {
        matches!(self.places.outputs.get(position), Some(Some(_)))
    }

    pub fn output<T: Pod>(&mut self, position: usize) -> &mut [T] {
        self.output_and_workspace::<T, u8>(position).0
    }

    pub fn output_and_workspace<T: Pod, W: Pod>(
        &mut self,
        position: usize,
    ) -> (&mut [T], &mut [W]) {
        let (output, workspace) = (self.target(position), &self.places.workspace);
        assert!(!overlap(output, workspace));
        // SAFETY: they are in bounds and apart, `optional` lends nothing that overlaps them, and
        // they hold the only borrow of `self`.
        let lend =
            |span| unsafe { slice::from_raw_parts_mut(self.memory.target(span), span.range.len()) };
        (cast_slice_mut(lend(output)), cast_slice_mut(lend(workspace)))
    }

    /// Copies bytes between an input and an output, each given as its position and an offset.
    /// The two may overlap, and bytes that are already in place are left alone.
    pub fn copy(&mut self, input: (usize, usize), output: (usize, usize), bytes: usize) {
        let (source, room) = match self.place(input.0).expect("a kernel copies inputs it has") {
            Place::Variable(span) => (self.memory.source(span), span.range.len()),
            Place::Constant(constant) => (constant.as_ptr(), constant.len()),
        };
        let target = self.target(output.0);
        assert!(input.1 + bytes <= room && output.1 + bytes <= target.range.len());
        let source = source.wrapping_add(input.1);
        let target = self.memory.target(target).wrapping_add(output.1);
        if source != target {
            // SAFETY: both are in bounds, and no slice of an output is lent meanwhile.
            unsafe { std::ptr::copy(source, target, bytes) };
        }
    }

    /// Fills the first output from an input of its size, and lends it.
    pub fn output_from<T: Pod>(&mut self, input: usize) -> &mut [T] {
        self.copy((input, 0), (0, 0), self.target(0).range.len());
        self.output(0)
    }
}
