//! Predicts the arena that the interpreter needs, and checks a plan's layout.
//!
//! This reads only the file, so it judges a model in the same way whoever wrote it.

mod head;
mod tail;

use crate::device::Build;
use crate::model::Model;
use crate::{TfliteError, WordSize};
pub(crate) use head::Head;
pub(crate) use tail::{operator_bytes, tensor_bytes};

/// What the interpreter needs for a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arena {
    /// The size to give it, for an arena that is aligned to 16 bytes. That is the head and the
    /// tail, or what it takes while loading the model if that is more.
    pub bytes: u64,
    /// Tensors and scratch buffers.
    pub head_bytes: u64,
    /// Its records, the kernels' state, and variables.
    pub tail_bytes: u64,
}

impl Arena {
    /// The head and the tail, which is what the interpreter says that it uses.
    pub fn used_bytes(&self) -> u64 {
        self.head_bytes + self.tail_bytes
    }
}

/// A model's arena under each build.
#[derive(Clone, Debug)]
pub(crate) struct Arenas(pub Vec<(Build, Arena)>);

impl Arenas {
    pub fn of(model: &Model, builds: &[Build], word: WordSize) -> Result<Self, TfliteError> {
        // Laying out a head is slow, and many builds ask for the same buffers.
        let mut heads: Vec<(Vec<_>, Head)> = Vec::new();
        let mut arenas = Vec::new();
        for &build in builds {
            let scratch: Vec<_> = model.calls().map(|call| call.scratch(build)).collect();
            let at = heads.iter().position(|(known, _)| *known == scratch).unwrap_or(heads.len());
            if at == heads.len() {
                heads.push((scratch, Head::of(model, build)?));
            }
            arenas.push((build, tail::arena(model, &heads[at].1, build, word)));
        }
        Ok(Self(arenas))
    }

    /// The build among `builds` that uses the most, and its arena, in a size that all can load.
    pub fn largest(&self, builds: &[Build]) -> (Build, Arena) {
        let among = || self.0.iter().filter(|(build, _)| builds.contains(build));
        let bytes = among().map(|(_, arena)| arena.bytes).max().unwrap_or(0);
        let (build, arena) =
            among().max_by_key(|(_, it)| it.used_bytes()).expect("one was measured");
        (*build, Arena { bytes, ..*arena })
    }
}
