//! Reads each constant from its file straight into the one place where kernels use it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::ops::{Deref, Range};
use std::sync::{Arc, Weak};

use bytemuck::cast_slice_mut;
use lowwater_kernels::Packing;
use lowwater_onnx::{Data, Model, Node, ValueId};

use crate::RuntimeError;
use crate::memory::ALIGNMENT;

/// The floats of a weight that are held twice while it is rearranged, unless one row has more.
const STAGED_FLOATS: usize = 1 << 16;

/// What tells the constants of one file apart, at any input sizes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Identity {
    Embedded(u64, usize),
    External(std::path::PathBuf, u64, usize),
    /// A hash of bytes that are in no file.
    Contents([u64; 2]),
}

/// Those of the constants that a model uses.
pub(crate) struct Identities(HashMap<ValueId, Identity>);

impl Identities {
    pub fn new(model: &Model) -> Self {
        let mut identities = HashMap::new();
        let results = model.outputs.iter().map(|&(_, id)| id);
        for id in model.nodes.iter().flat_map(Node::reads).chain(results) {
            if let Some(data) = &model.values[id].constant {
                identities.entry(id).or_insert_with(|| identity(data));
            }
        }
        Self(identities)
    }

    pub fn of(&self, id: ValueId) -> Option<&Identity> {
        self.0.get(&id)
    }
}

fn identity(data: &Data) -> Identity {
    match data {
        Data::Embedded { offset, len, .. } => Identity::Embedded(*offset, *len),
        Data::External { location, offset, len, .. } => {
            Identity::External(location.clone(), *offset, *len)
        }
        Data::Memory(bytes) => contents(bytes),
        Data::Sparse { len, starts, values } => contents((len, starts, values)),
    }
}

fn contents(data: impl Hash) -> Identity {
    Identity::Contents([0u8, 1].map(|half| {
        let mut hasher = DefaultHasher::new();
        (half, &data).hash(&mut hasher);
        hasher.finish()
    }))
}

/// The aligned bytes of one constant.
pub(crate) struct Constant {
    block: Vec<u8>,
    range: Range<usize>,
}

impl Constant {
    fn read(data: &Data, packing: Option<Packing>) -> io::Result<Self> {
        let (mut block, room) = (Vec::new(), data.byte_count() + ALIGNMENT);
        block.try_reserve_exact(room)?;
        block.resize(room, 0u8);
        let start = block.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let range = start..start + data.byte_count();
        let target = &mut block[range.clone()];
        match packing.filter(|_| !target.is_empty()) {
            Some(packing) => read_packed(data, packing, cast_slice_mut(target))?,
            None => data.read_at(0, target)?,
        }
        Ok(Self { block, range })
    }
}

impl Deref for Constant {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.block[self.range.clone()]
    }
}

type Key = (Identity, Option<Packing>);

/// The constants that a plan needs, numbered as they are met.
#[derive(Default)]
pub(crate) struct Needs {
    numbers: HashMap<Key, usize>,
    entries: Vec<(ValueId, Data, Key)>,
}

impl Needs {
    pub fn number(&mut self, id: ValueId, data: &Data, key: Key) -> usize {
        *self.numbers.entry(key).or_insert_with_key(|key| {
            self.entries.push((id, data.clone(), key.clone()));
            self.entries.len() - 1
        })
    }
}

/// The constants that the plans of one file share. Each lives as long as a plan uses it.
#[derive(Default)]
pub(crate) struct Weights(HashMap<Key, Weak<Constant>>);

impl Weights {
    /// Reads those that no plan holds yet. Takes the model, so that a weight which it has in
    /// memory is freed once it is placed.
    pub fn supply(
        &mut self,
        needs: Needs,
        model: Model,
    ) -> Result<Vec<Arc<Constant>>, RuntimeError> {
        let names: Vec<_> = needs.entries.iter().map(|e| model.values[e.0].name.clone()).collect();
        drop((model, needs.numbers));
        self.0.retain(|_, constant| constant.strong_count() > 0);
        let supply = |((_, data, key), name): ((_, Data, Key), String)| {
            if let Some(constant) = self.0.get(&key).and_then(Weak::upgrade) {
                return Ok(constant);
            }
            let failure =
                |cause| RuntimeError::System { action: format!("read the weight {name:?}"), cause };
            let constant = Arc::new(Constant::read(&data, key.1).map_err(failure)?);
            self.0.insert(key, Arc::downgrade(&constant));
            Ok(constant)
        };
        needs.entries.into_iter().zip(names).map(supply).collect()
    }
}

fn read_packed(data: &Data, packing: Packing, target: &mut [f32]) -> io::Result<()> {
    let length = packing.row_length();
    let mut staged = vec![0.0; STAGED_FLOATS.next_multiple_of(length).min(target.len())];
    for start in (0..target.len()).step_by(staged.len()) {
        staged.truncate(target.len() - start);
        data.read_at(start * size_of::<f32>(), cast_slice_mut(&mut staged))?;
        packing.place(start / length, &staged, target);
    }
    Ok(())
}
