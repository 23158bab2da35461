//! What a back end provides.

use std::collections::HashMap;
use std::sync::Arc;

use lowwater_kernels::{Packing, Workers};
use lowwater_onnx::{Model, Node, ValueId};

use crate::editor::Editor;
use crate::memory::Operands;
use crate::weights::Constant;

/// A way to run operators. Every refusal is a reason for people.
pub(crate) trait Backend {
    fn name(&self) -> &'static str;

    /// Whether it can run a node of the file.
    fn accepts(&self, model: &Model, node: &Node) -> Result<(), String>;

    /// Whether its kernels cope with the parts of a concatenation or a split lying in the whole.
    fn has_sub_tensors(&self) -> bool;

    /// Turns a segment into the operators that will run, in its own layout. `results` are read
    /// elsewhere, and like the segment's inputs they keep the file's layout.
    fn lower(
        &self,
        editor: &mut Editor,
        segment: Vec<Node>,
        results: &[ValueId],
    ) -> Result<Vec<Node>, String>;

    /// The kernel of one of those operators. It reads a constant in `shared` as that says, if it
    /// can, and it always can if that is the file's order.
    fn kernel(&self, model: &Model, node: &Node, shared: &Orders) -> Result<Kernel, String>;
}

/// The back end that is asked first, and the one that takes what is left.
#[derive(Clone, Copy)]
pub(crate) struct Backends<'a> {
    pub host: &'a dyn Backend,
    pub guest: &'a dyn Backend,
}

impl<'a> Backends<'a> {
    pub fn get(self, is_guest: bool) -> &'a dyn Backend {
        if is_guest { self.guest } else { self.host }
    }
}

/// How some constants are held. `None` is the file's order.
pub(crate) type Orders = HashMap<ValueId, Option<Packing>>;

type Run = dyn Fn(&mut Operands, &Workers) -> Result<(), String> + Send + Sync;

/// An operator's code, and what it needs of the plan.
#[derive(Clone)]
pub(crate) struct Kernel {
    pub run: Arc<Run>,
    /// The inputs that the first output may lie over.
    pub in_place: &'static [usize],
    /// A constant input that it reads in an order of its own.
    pub packed: Option<(usize, Packing)>,
    /// A constant input that it reads from the file itself.
    pub unread: Option<usize>,
    /// Scratch space, which the plan puts in the arena.
    pub workspace_bytes: usize,
    /// Weights that it holds itself, and that are not its operands.
    pub constants: Vec<Arc<Constant>>,
}

impl Kernel {
    pub fn new(run: impl Fn(&mut Operands, &Workers) + Send + Sync + 'static) -> Self {
        Self::fallible(move |operands, workers| {
            run(operands, workers);
            Ok(())
        })
    }

    pub fn fallible(
        run: impl Fn(&mut Operands, &Workers) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        let run = Arc::new(run);
        Self {
            run,
            in_place: &[],
            packed: None,
            unread: None,
            workspace_bytes: 0,
            constants: Vec::new(),
        }
    }

    /// How it needs the constant at an input's `position`.
    pub fn packing(&self, position: usize) -> Option<Packing> {
        self.packed.filter(|packed| packed.0 == position).map(|packed| packed.1)
    }

    pub fn in_place(self, in_place: &'static [usize]) -> Self {
        Self { in_place, ..self }
    }
}
