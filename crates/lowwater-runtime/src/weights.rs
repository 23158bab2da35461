//! Reads each constant from its file straight into the one place where kernels use it.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::ops::{Deref, Range};
use std::sync::{Arc, Weak};

use bytemuck::{cast_slice, cast_slice_mut};
use lowwater_kernels::{Packing, Short, Stored};
use lowwater_onnx::{Data, Model, Value, ValueId};

use crate::RuntimeError;
use crate::memory::ALIGNMENT;

/// The bytes of a weight that are held twice while it is rearranged, unless one row has more.
const STAGED_BYTES: usize = 1 << 18;

/// Smaller weights stay in the cache, where widening them costs more than it saves.
const LEAST_NARROWED_BYTES: usize = 1 << 18;

/// What tells the constants of one file apart, at any input sizes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Identity {
    Embedded(u64, usize),
    External(std::path::PathBuf, u64, usize),
    /// A hash of bytes that are in no file.
    Contents([u64; 2]),
}

/// Smaller constants are not worth sharing.
const LEAST_SHARED_BYTES: usize = 257;

/// That of a constant that is worth holding only once.
pub(crate) fn identity(value: &Value) -> Option<Identity> {
    Some(match value.constant.as_ref().filter(|data| data.byte_count() >= LEAST_SHARED_BYTES)? {
        Data::Embedded { offset, len, .. } => Identity::Embedded(*offset, *len),
        Data::External { location, offset, len, .. } => {
            Identity::External(location.clone(), *offset, *len)
        }
        Data::Varints { encoded, .. } => {
            return identity(&Value { constant: Some((**encoded).clone()), ..value.clone() });
        }
        Data::Memory(bytes) => contents(bytes),
        Data::Sparse { len, starts, values } => contents((len, starts, values)),
    })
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
    pub packing: Option<Packing>,
    /// What its float32 elements are held as, if that loses nothing.
    pub short: Option<Short>,
}

impl Constant {
    fn zeroed(bytes: usize, packing: Option<Packing>, short: Option<Short>) -> io::Result<Self> {
        let block = bytemuck::try_zeroed_vec::<u8>(bytes + ALIGNMENT);
        let block = block.map_err(|()| io::ErrorKind::OutOfMemory)?;
        let start = block.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Self { block, range: start..start + bytes, packing, short })
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.block[self.range.clone()]
    }

    fn read(data: &Data, packing: Option<Packing>) -> io::Result<Self> {
        let Some(order) = packing.filter(|_| data.byte_count() > 0) else {
            let mut constant = Self::zeroed(data.byte_count(), packing, None)?;
            return data.read_at(0, constant.bytes_mut()).map(|()| constant);
        };
        if order.stored == Stored::Floats && data.byte_count() >= LEAST_NARROWED_BYTES {
            for short in [Short::Brain, Short::Half] {
                if let Some(constant) = Self::narrowed(data, order, short)? {
                    return Ok(constant);
                }
            }
        }
        let mut constant = Self::zeroed(order.packed_bytes(data.byte_count()), packing, None)?;
        all_rows(data, order, |first, rows| {
            order.place(first, rows, constant.bytes_mut());
            true
        })?;
        Ok(constant)
    }

    /// Many models were trained in 16 bits, and only exported in 32.
    fn narrowed(data: &Data, packing: Packing, short: Short) -> io::Result<Option<Self>> {
        let mut sample = [0.0; 64];
        data.read_at(0, cast_slice_mut(&mut sample))?;
        if !short.narrow(&sample, &mut [0; 64]) {
            return Ok(None);
        }
        let mut constant = Self::zeroed(data.byte_count() / 2, Some(packing), Some(short))?;
        let (order, mut bits) = (Packing { stored: Stored::Plain(2), ..packing }, Vec::new());
        let is_exact = all_rows(data, packing, |first, rows| {
            bits.resize(rows.len() / 4, 0);
            let is_exact = short.narrow(cast_slice(rows), &mut bits);
            order.place(first, cast_slice(&bits), constant.bytes_mut());
            is_exact
        })?;
        Ok(is_exact.then_some(constant))
    }
}

impl Deref for Constant {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.block[self.range.clone()]
    }
}

/// One copy of a constant, and its order.
type Held = (Option<Packing>, Weak<Constant>);

/// The constants that the plans of one file share. Each lives as long as a plan uses it.
#[derive(Default)]
pub(crate) struct Weights {
    copies: HashMap<Identity, Vec<Held>>,
    /// How many entries there were after dead ones were last removed.
    swept: usize,
}

impl Weights {
    /// How some plan holds this constant already.
    pub fn order(&self, identity: &Identity) -> Option<Option<Packing>> {
        Some(self.copies.get(identity)?.iter().find(|copy| copy.1.strong_count() > 0)?.0)
    }

    /// Reads a constant of `model`, unless a plan holds it.
    pub fn supply(
        &mut self,
        model: &Model,
        id: ValueId,
        packing: Option<Packing>,
    ) -> Result<Arc<Constant>, RuntimeError> {
        let value = &model.values[id];
        let read = || {
            let data = value.constant.as_ref().expect("only constants are supplied");
            let action = || format!("read the weight {:?}", value.name);
            let constant = Constant::read(data, packing).map(Arc::new);
            constant.map_err(|cause| RuntimeError::System { action: action(), cause })
        };
        let Some(identity) = identity(value).filter(|_| !model.varying.contains(&id)) else {
            return read();
        };
        if self.copies.len() > 2 * self.swept {
            self.copies.retain(|_, copies| copies.iter().any(|copy| copy.1.strong_count() > 0));
            self.swept = self.copies.len();
        }
        let copies = self.copies.entry(identity).or_default();
        copies.retain(|copy| copy.1.strong_count() > 0);
        if let Some(held) = copies.iter().find(|copy| copy.0 == packing).and_then(|c| c.1.upgrade())
        {
            return Ok(held);
        }
        let constant = read()?;
        copies.push((packing, Arc::downgrade(&constant)));
        Ok(constant)
    }
}

/// The bytes of some constants, of which each counts once.
pub(crate) fn total_bytes<'a>(constants: impl Iterator<Item = &'a Arc<Constant>>) -> u64 {
    let mut seen = HashSet::new();
    constants.filter(|it| seen.insert(Arc::as_ptr(it))).map(|it| it.len() as u64).sum()
}

/// Shows `take` a few rows at a time, with the number of the first, for as long as it agrees.
fn all_rows(
    data: &Data,
    packing: Packing,
    mut take: impl FnMut(usize, &[u8]) -> bool,
) -> io::Result<bool> {
    let (length, total) = (packing.row_bytes(), data.byte_count());
    let is_sequential = matches!(data, Data::Varints { .. });
    let step = if is_sequential { total } else { STAGED_BYTES.next_multiple_of(length).min(total) };
    let mut words = vec![0_u32; step.div_ceil(4)];
    for start in (0..total).step_by(step) {
        let staged = &mut cast_slice_mut(&mut words)[..step.min(total - start)];
        data.read_at(start, staged)?;
        if !take(start / length, staged) {
            return Ok(false);
        }
    }
    Ok(true)
}
