//! The arena, and one step's access to it. All aliasing of its bytes is decided here.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use memmap2::MmapMut;

use crate::RuntimeError;
use crate::weights::Constant;

/// A cache line, and the widest vector.
pub(crate) const ALIGNMENT: usize = 64;

/// Zeroed, aligned bytes, which take no memory until they are written.
pub(crate) fn reserve(bytes: usize, purpose: &str) -> Result<MmapMut, RuntimeError> {
    let action = || format!("reserve {bytes} bytes for {purpose}");
    let block = MmapMut::map_anon(bytes);
    block.map_err(|cause| RuntimeError::System { action: action(), cause })
}

/// Where a tensor's bytes are.
#[derive(Clone, Debug)]
pub(crate) enum Place {
    Arena(Range<usize>),
    /// A position among the program's constants.
    Weights(usize),
}

/// Where a step's tensors are, by the node's positions.
#[derive(Debug, Default)]
pub(crate) struct Places {
    pub inputs: Vec<Option<Place>>,
    pub outputs: Vec<Option<Range<usize>>>,
    pub workspace: Range<usize>,
}

fn overlap(first: &Range<usize>, second: &Range<usize>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

impl Places {
    pub fn reads(&self) -> impl Iterator<Item = &Range<usize>> {
        self.inputs.iter().flatten().filter_map(|place| match place {
            Place::Arena(range) => Some(range),
            Place::Weights(_) => None,
        })
    }

    pub fn writes(&self) -> impl Iterator<Item = &Range<usize>> {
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

/// The memory of a run, which several threads use at once.
pub(crate) struct Memory<'a> {
    arena: *mut u8,
    arena_bytes: usize,
    weights: &'a [Arc<Constant>],
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the arena is reached only through `operands`, whose caller rules out races.
unsafe impl Sync for Memory<'_> {}

impl<'a> Memory<'a> {
    pub fn new(arena: &'a mut [u8], weights: &'a [Arc<Constant>]) -> Self {
        Self { arena: arena.as_mut_ptr(), arena_bytes: arena.len(), weights, borrow: PhantomData }
    }

    /// # Safety
    ///
    /// While the result or a slice from it lives, no other may for places that conflict.
    pub unsafe fn operands<'s>(&'s self, places: &'s Places) -> Operands<'s> {
        Operands { memory: self, places }
    }

    fn start(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.arena_bytes);
        self.arena.wrapping_add(range.start)
    }
}

/// One step's tensors. It lends one output at a time, and no input that an output overlaps.
pub(crate) struct Operands<'a> {
    memory: &'a Memory<'a>,
    places: &'a Places,
}

impl<'a> Operands<'a> {
    fn place(&self, position: usize) -> Option<&'a Place> {
        self.places.inputs.get(position)?.as_ref()
    }

    fn target(&self, position: usize) -> &'a Range<usize> {
        self.places.outputs[position].as_ref().expect("a kernel writes only outputs that it has")
    }

    pub fn input<T: Pod>(&self, position: usize) -> &'a [T] {
        self.optional(position).expect("a kernel reads only inputs that it has")
    }

    pub fn optional<T: Pod>(&self, position: usize) -> Option<&'a [T]> {
        Some(cast_slice(match self.place(position)? {
            &Place::Weights(number) => &self.memory.weights[number],
            Place::Arena(range) => {
                assert!(!self.places.writes().any(|written| overlap(written, range)));
                // SAFETY: it is in bounds, and neither this step nor one beside it writes there.
                unsafe { slice::from_raw_parts(self.memory.start(range), range.len()) }
            }
        }))
    }

    /// An input, unless it is omitted or the first output lies exactly over it.
    pub fn apart<T: Pod>(&self, position: usize) -> Option<&'a [T]> {
        match self.place(position)? {
            Place::Arena(range) if range == self.target(0) => None,
            _ => self.optional(position),
        }
    }

    pub fn output<T: Pod>(&mut self, position: usize) -> &mut [T] {
        self.output_and_workspace(position).0
    }

    pub fn output_and_workspace<T: Pod>(&mut self, position: usize) -> (&mut [T], &mut [T]) {
        let (output, workspace) = (self.target(position), &self.places.workspace);
        assert!(!overlap(output, workspace));
        // SAFETY: they are in bounds and apart, `optional` lends nothing that overlaps them, and
        // they hold the only borrow of `self`.
        let lend = |range| unsafe {
            cast_slice_mut(slice::from_raw_parts_mut(self.memory.start(range), range.len()))
        };
        (lend(output), lend(workspace))
    }

    /// Copies bytes between an input and an output, each given as its position and an offset.
    /// The two may overlap, and bytes that are already in place are left alone.
    pub fn copy(&mut self, input: (usize, usize), output: (usize, usize), bytes: usize) {
        let (source, room) = match self.place(input.0).expect("a kernel copies inputs it has") {
            Place::Arena(range) => (self.memory.start(range).cast_const(), range.len()),
            &Place::Weights(at) => {
                (self.memory.weights[at].as_ptr(), self.memory.weights[at].len())
            }
        };
        let target = self.target(output.0);
        assert!(input.1 + bytes <= room && output.1 + bytes <= target.len());
        let source = source.wrapping_add(input.1);
        let target = self.memory.start(target).wrapping_add(output.1);
        if source != target {
            // SAFETY: both are in bounds, and no slice of an output is lent meanwhile.
            unsafe { std::ptr::copy(source, target, bytes) };
        }
    }

    /// Fills the first output from an input of its size, and lends it.
    pub fn output_from<T: Pod>(&mut self, input: usize) -> &mut [T] {
        self.copy((input, 0), (0, 0), self.target(0).len());
        self.output(0)
    }
}
