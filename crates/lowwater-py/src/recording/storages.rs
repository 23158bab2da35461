//! The storage behind each value: finding it, noticing when it changes, and letting it go.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lowwater_record::{Call, Chores, Fingerprint, Made, Origin, Others, ValueId};
use pyo3::intern;
use pyo3::prelude::*;

use super::sources::{LITERAL_BYTES, Source};
use super::state::State;
use super::torch::{torch, untraced};
use super::transfers::Far;

/// At each call this many of the youngest values in use are looked at, and a few of the rest.
const YOUNG: usize = 32;
const OLD: usize = 4;

/// We hold the storage of every resident value, and ask torch whether anyone else does.
#[derive(Default)]
pub struct Slot {
    pub storage: Option<Py<PyAny>>,
    /// What torch counts the storage's users by.
    pub id: Option<Py<PyAny>>,
    pub is_on_host: bool,
    /// The bytes of the storage that it was first on.
    pub length: usize,
    pub print: Fingerprint,
    /// Its handles that autograd holds.
    pub handles: Vec<usize>,
    /// Bytes that `empty` left and no call has been seen to write.
    pub unwritten: u64,
    /// It holds zeros for a rehearsal.
    pub is_stand_in: bool,
    pub source: Option<Box<Source>>,
    pub far: Option<Far>,
}

/// A tensor that lies on one storage in a way that a window describes.
pub struct Stored<'py> {
    pub tensor: Bound<'py, PyAny>,
    pub storage: Bound<'py, PyAny>,
    pub is_on_host: bool,
}

impl<'py> Stored<'py> {
    /// There is none for a sparse, nested, quantised, meta or wrapper tensor.
    pub fn of(tensor: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let py = tensor.py();
        // A subclass may run any code when it is asked for its storage, even ours.
        if torch(py)?.intercepts_calls(&tensor.get_type()) {
            return Ok(None);
        }
        let is = |name| tensor.getattr(name)?.is_truthy();
        let is_on_host = is(intern!(py, "is_cpu"))?;
        if is(intern!(py, "is_nested"))?
            || is(intern!(py, "is_quantized"))?
            || !is_on_host && is(intern!(py, "is_meta"))?
        {
            return Ok(None);
        }
        let storage = tensor.call_method0(intern!(py, "untyped_storage")).ok();
        Ok(storage.map(|storage| Self { tensor: tensor.clone(), storage, is_on_host }))
    }

    pub fn key(&self) -> usize {
        self.storage.as_ptr() as usize
    }
}

pub fn length(storage: &Bound<PyAny>) -> PyResult<usize> {
    storage.call_method0(intern!(storage.py(), "nbytes"))?.extract()
}

pub fn address(storage: &Bound<PyAny>) -> PyResult<usize> {
    storage.call_method0(intern!(storage.py(), "data_ptr"))?.extract()
}

/// Whether NumPy, a file or another process may write to it.
pub fn is_exposed(storage: &Bound<PyAny>) -> PyResult<bool> {
    Ok(!storage.call_method0(intern!(storage.py(), "resizable"))?.is_truthy()?)
}

impl Slot {
    /// The fingerprint of its contents now.
    pub fn fingerprint(&self, py: Python, is_thorough: bool) -> PyResult<Fingerprint> {
        let Some(storage) = &self.storage else { return Ok(Fingerprint::default()) };
        let storage = storage.bind(py);
        let length = length(storage)?;
        let span = self.source.as_ref().map_or(0..length, |source| source.held_span());
        let span: Range<usize> = span.start.min(length)..span.end.min(length);
        if !self.is_on_host {
            let checksum = torch(py)?.checksum.bind(py);
            let sum =
                is_thorough.then(|| untraced(checksum, (storage, span.start, span.end))?.extract());
            return Ok(Fingerprint::remote(span.len() as u64, sum.transpose()?));
        }
        // A tensor of zeros that torch only pretends to have has no address.
        let start = address(storage).unwrap_or(0) as *const u8;
        if start.is_null() {
            return Ok(Fingerprint::default());
        }
        // SAFETY: the span lies within a storage that we hold, and only Python could resize it.
        let bytes = unsafe { std::slice::from_raw_parts(start.add(span.start), span.len()) };
        Ok(Fingerprint::of(bytes, is_thorough))
    }

    /// A sharded weight is not, between its forward and its backward.
    pub fn is_available(&self, py: Python) -> PyResult<bool> {
        match (&self.storage, &self.source) {
            (Some(storage), Some(source)) => {
                Ok(length(storage.bind(py))? >= source.held_span().end)
            }
            (storage, _) => Ok(storage.is_some()),
        }
    }

    pub fn has_changed(&self, py: Python, is_thorough: bool) -> PyResult<bool> {
        let now = self.fingerprint(py, is_thorough && self.print.is_thorough())?;
        Ok(!self.print.agrees_with(now))
    }
}

impl State {
    pub fn is_suspect(&self) -> bool {
        self.sightings.get().is_suspect.load(Relaxed)
    }

    pub fn suspect(&self) {
        self.sightings.get().is_suspect.store(true, Relaxed);
    }

    /// The bytes that a storage counts for.
    pub fn charge(&self, stored: &Stored) -> PyResult<u64> {
        let is_counted = stored.is_on_host == self.device.is_none();
        Ok(if is_counted { length(&stored.storage)? as u64 } else { 0 })
    }

    /// Puts `value` on `storage`.
    pub fn install(
        &mut self,
        value: ValueId,
        storage: &Bound<PyAny>,
        is_thorough: bool,
    ) -> PyResult<()> {
        self.put_on(value, storage)?;
        self.slots[value].print = self.slots[value].fingerprint(storage.py(), is_thorough)?;
        Ok(())
    }

    /// The same, for a storage that is yet to be filled with what the value held.
    pub fn put_on(&mut self, value: ValueId, storage: &Bound<PyAny>) -> PyResult<()> {
        let slot = &mut self.slots[value];
        slot.id = Some(storage.getattr(intern!(storage.py(), "_cdata"))?.unbind());
        slot.storage = Some(storage.clone().unbind());
        slot.length = length(storage)?;
        self.by_storage.entry(storage.as_ptr() as usize).or_default().push(value);
        Ok(())
    }

    /// Makes room for a new storage of `value`, and returns its bytes and its device.
    pub fn prepare_storage(
        &mut self,
        py: Python,
        value: ValueId,
    ) -> PyResult<(usize, Option<Py<PyAny>>)> {
        if self.gauge.is_some() {
            self.evict_for(py, self.ledger.bytes(value))?;
        }
        let slot = &self.slots[value];
        let device = self.device.as_ref().filter(|_| !slot.is_on_host);
        Ok((slot.length, device.map(|device| device.clone_ref(py))))
    }

    /// `value` is on that storage.
    pub fn supply(&mut self, py: Python, value: ValueId) -> PyResult<()> {
        self.ledger.supply(value);
        self.account.assume(self.ledger.bytes(value), 0);
        self.collect(py)
    }

    /// Takes `value` off its storage.
    pub fn uninstall(&mut self, value: ValueId) -> Option<Py<PyAny>> {
        let storage = self.slots[value].storage.take()?;
        let key = storage.as_ptr() as usize;
        if let Some(values) = self.by_storage.get_mut(&key) {
            values.retain(|&other| other != value);
            if values.is_empty() {
                self.by_storage.remove(&key);
            }
        }
        Some(storage)
    }

    /// The value that the step made on this storage, if it made one.
    pub fn made_on(&self, stored: &Stored) -> Option<ValueId> {
        let value = *self.by_storage.get(&stored.key())?.first()?;
        self.slots[value].source.is_none().then_some(value)
    }

    /// Whether the storage was allocated during the step, by no call that we saw.
    pub fn is_unclaimed(&self, stored: &Stored) -> PyResult<bool> {
        Ok(stored.is_on_host
            && !self.by_storage.contains_key(&stored.key())
            && self.account.owns(address(&stored.storage).unwrap_or(0)))
    }

    /// The present version of `value`, which is about to be read or saved.
    pub fn verified(&mut self, py: Python, value: ValueId) -> PyResult<ValueId> {
        self.ledger.hold(value);
        let slot = &self.slots[value];
        let Some(storage) =
            slot.storage.as_ref().filter(|_| !slot.is_stand_in).map(|it| it.bind(py).clone())
        else {
            return Ok(value);
        };
        if slot.print.is_thorough() && is_exposed(&storage)? {
            self.suspect();
        }
        if slot.unwritten > 0 || slot.has_changed(py, true)? {
            return self.written_unseen(&storage, slot.is_on_host, Some(value));
        }
        Ok(value)
    }

    /// Records that something which we cannot repeat has filled `storage`.
    pub fn written_unseen(
        &mut self,
        storage: &Bound<PyAny>,
        is_on_host: bool,
        old: Option<ValueId>,
    ) -> PyResult<ValueId> {
        let is_literal = old.is_none() && length(storage)? as u64 <= LITERAL_BYTES;
        if !is_literal {
            self.suspect();
        }
        let is_counted = is_on_host == self.device.is_none();
        let bytes = if is_counted { length(storage)? as u64 } else { 0 };
        let others = self.account.others().saturating_sub(if old.is_some() { 0 } else { bytes });
        let origin = Arc::new(Origin { kind: "an unseen kernel".into(), ..Origin::default() });
        old.inspect(|&old| self.ledger.forget_far(old));
        let changes = Vec::from_iter(old);
        let call = Call { origin, reads: changes.clone(), changes, ..Call::default() };
        let others = Others { before: others, peak: others };
        self.ledger.record(Made { call, operator: 0, bytes: vec![bytes], others });
        self.recipes.push(None);
        let new = self.slots.push(Slot { is_on_host, ..Slot::default() });
        if let Some(old) = old {
            self.pass_on(old, new, None)?;
        }
        self.install(new, storage, true)?;
        self.collect(storage.py())?;
        self.account.take_others_peak();
        Ok(new)
    }

    /// The storage of `old` now holds `new`. There may be a `copy` of what it held.
    pub fn pass_on(
        &mut self,
        old: ValueId,
        new: ValueId,
        copy: Option<&Bound<PyAny>>,
    ) -> PyResult<()> {
        self.uninstall(old);
        self.slots[new].handles = std::mem::take(&mut self.slots[old].handles);
        for &index in &self.slots[new].handles {
            self.handles[index].iter_mut().for_each(|handle| handle.value = new);
        }
        if let Some(copy) = copy {
            self.install(old, copy, false)?;
            self.ledger.supply(old);
            self.ledger.release(old);
        } else if self.ledger.is_irreplaceable(old) {
            self.ledger.spoil(old);
        }
        Ok(())
    }

    /// How many tensors that are not ours lie on `value`.
    pub fn users(&self, py: Python, value: ValueId) -> PyResult<usize> {
        let slot = &self.slots[value];
        let Some(id) = slot.id.as_ref().filter(|_| slot.storage.is_some()) else {
            return Ok(0);
        };
        let handles = slot.handles.iter().filter_map(|&index| self.handles[index].as_ref());
        let ours = 1 + handles.filter(|handle| handle.has_tensor()).count();
        Ok(torch(py)?
            .storage_use_count
            .call1(py, (id,))?
            .extract::<usize>(py)?
            .saturating_sub(ours))
    }

    /// Finds the values that the step's code has let go of.
    pub fn poll(&mut self, py: Python, polls_all: bool) -> PyResult<()> {
        let in_use = self.ledger.in_use();
        let young = if polls_all { 0 } else { in_use.len().saturating_sub(YOUNG) };
        let old = (0..OLD.min(young)).map(|index| (self.polls * OLD + index) % young);
        let mut released = Vec::new();
        for value in old.chain(young..in_use.len()).map(|index| in_use[index]) {
            if self.users(py, value)? == 0 {
                released.push(value);
            }
        }
        self.polls += 1;
        for mut value in released {
            let slot = &self.slots[value];
            if slot.is_stand_in {
                self.ledger.discard(&[value]);
                continue;
            }
            let is_needed_as_is = self.ledger.is_kept(value)
                || self.ledger.is_far(value)
                || self.ledger.is_root(value) && self.ledger.has_readers(value);
            if is_needed_as_is && !self.ledger.is_rehearsing() {
                value = self.verified(py, value)?;
            }
            self.ledger.release(value);
        }
        self.collect(py)
    }

    /// Carries out what the ledger has decided.
    pub fn collect(&mut self, py: Python) -> PyResult<()> {
        let Chores { sent, freed, forgotten, retired } = self.ledger.take_chores();
        retired.into_iter().for_each(|call| self.recipes[call] = None);
        for value in sent {
            if self.ledger.is_far(value) {
                self.start_offload(py, value);
            }
        }
        for value in freed {
            if !self.ledger.is_resident(value) && self.await_offload(py, value) {
                // What it would have brought is not wanted, so neither is its failure.
                let _ = self.await_reload(py, value);
                self.vacate(py, value)?;
            }
        }
        for value in forgotten.into_iter().filter(|&value| !self.ledger.is_far(value)) {
            self.slots[value].far = None;
        }
        self.account.set_values(self.ledger.resident_bytes());
        Ok(())
    }

    pub fn vacate(&mut self, py: Python, value: ValueId) -> PyResult<()> {
        let slot = &mut self.slots[value];
        slot.is_stand_in = false;
        if let Some(source) = &mut slot.source {
            source.leaf = None;
        }
        for &index in &slot.handles {
            self.handles[index].as_mut().map(|handle| handle.drop_tensor(py)).transpose()?;
        }
        if self.uninstall(value).is_some() {
            self.account.assume(0, self.ledger.bytes(value));
        }
        Ok(())
    }
}
