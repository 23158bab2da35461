//! The storage behind each value: finding it, noticing when it changes, and letting it go.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lowwater_record::{Call, Chores, Few, Fingerprint, Made, Origin, Others, ValueId};
use pyo3::prelude::*;

use super::fields::{Storage, TensorFields};
use super::sources::{LITERAL_BYTES, Source};
use super::state::State;
use super::tensors::Stored;
use super::torch::{torch, untraced};
use super::transfers::Far;

/// At each call this many of the youngest values in use are looked at, and a few of the rest.
const YOUNG: usize = 32;
const OLD: usize = 4;

/// We hold the storage of every resident value, and ask torch whether anyone else does.
#[derive(Default)]
pub struct Slot {
    pub storage: Option<Storage>,
    /// The tensor that a repeat made it as.
    pub remade: Option<Py<PyAny>>,
    pub is_on_host: bool,
    /// The bytes of the storage that it was first on.
    pub length: usize,
    pub print: Fingerprint,
    /// Its handles that autograd holds.
    pub handles: Few<usize>,
    /// Bytes that `empty` left and no call has been seen to write.
    pub unwritten: u64,
    /// It holds zeros for a rehearsal.
    pub is_stand_in: bool,
    pub source: Option<Box<Source>>,
    pub far: Option<Far>,
}

impl Slot {
    /// The fingerprint of its contents now.
    pub fn fingerprint(&self, py: Python, is_thorough: bool) -> PyResult<Fingerprint> {
        let Some(storage) = &self.storage else { return Ok(Fingerprint::default()) };
        let length = storage.fields().length();
        let span = self.source.as_ref().map_or(0..length, |source| source.held_span());
        let span: Range<usize> = span.start.min(length)..span.end.min(length);
        if !self.is_on_host {
            let checksum = torch(py)?.checksum.bind(py);
            let bytes = (&storage.object, span.start, span.end);
            let sum = is_thorough.then(|| untraced(checksum, bytes)?.extract());
            return Ok(Fingerprint::remote(span.len() as u64, sum.transpose()?));
        }
        let start = storage.fields().address() as *const u8;
        if start.is_null() {
            return Ok(Fingerprint::default());
        }
        // SAFETY: the span lies within a storage that we hold, and only Python could resize it.
        let bytes = unsafe { std::slice::from_raw_parts(start.add(span.start), span.len()) };
        Ok(Fingerprint::of(bytes, is_thorough))
    }

    /// A sharded weight is not, between its forward and its backward.
    pub fn is_available(&self) -> bool {
        let needed = self.source.as_ref().map_or(0, |source| source.held_span().end);
        self.storage.as_ref().is_some_and(|storage| storage.fields().length() >= needed)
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
    pub fn charge(&self, stored: &Stored) -> u64 {
        let is_counted = stored.sort.is_on_host == self.device.is_none();
        if is_counted { stored.storage().length() as u64 } else { 0 }
    }

    /// Puts `value` on `storage`.
    pub fn install(
        &mut self,
        py: Python,
        value: ValueId,
        storage: Storage,
        is_thorough: bool,
    ) -> PyResult<()> {
        self.put_on(value, storage);
        self.slots[value].print = self.slots[value].fingerprint(py, is_thorough)?;
        Ok(())
    }

    /// The same, for a storage that is yet to be filled with what the value held.
    pub fn put_on(&mut self, value: ValueId, storage: Storage) {
        self.by_storage.entry(storage.fields().key()).or_default().push(value);
        let slot = &mut self.slots[value];
        (slot.length, slot.storage) = (storage.fields().length(), Some(storage));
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
    pub fn uninstall(&mut self, value: ValueId) -> Option<Storage> {
        let storage = self.slots[value].storage.take()?;
        let key = storage.fields().key();
        self.slots[value].remade = None;
        if let Some(values) = self.by_storage.get_mut(&key) {
            values.retain(|other| *other != value);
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
    pub fn is_unclaimed(&self, stored: &Stored) -> bool {
        stored.sort.is_on_host
            && !self.by_storage.contains_key(&stored.key())
            && self.account.owns(stored.storage().address())
    }

    /// The present version of `value`, which is about to be read or saved.
    pub fn verified(&mut self, py: Python, value: ValueId) -> PyResult<ValueId> {
        self.ledger.hold(value);
        let slot = &self.slots[value];
        let Some(storage) = slot.storage.as_ref().filter(|_| !slot.is_stand_in) else {
            return Ok(value);
        };
        if slot.print.is_thorough() && storage.is_exposed(py)? {
            self.suspect();
        }
        if slot.unwritten > 0 || slot.has_changed(py, true)? {
            return self.written_unseen(py, storage.clone_ref(py), slot.is_on_host, Some(value));
        }
        Ok(value)
    }

    /// Records the value of a tensor that was allocated during the step, by no call that we saw.
    pub fn claim(&mut self, stored: &Stored) -> PyResult<ValueId> {
        let storage = Storage::of(&stored.tensor)?;
        self.written_unseen(stored.tensor.py(), storage, stored.sort.is_on_host, None)
    }

    /// Records that something which we cannot repeat has filled `storage`.
    fn written_unseen(
        &mut self,
        py: Python,
        storage: Storage,
        is_on_host: bool,
        old: Option<ValueId>,
    ) -> PyResult<ValueId> {
        let length = storage.fields().length() as u64;
        let is_literal = old.is_none() && length <= LITERAL_BYTES;
        if !is_literal {
            self.suspect();
        }
        let is_counted = is_on_host == self.device.is_none();
        let bytes = if is_counted { length } else { 0 };
        let others = self.account.others().saturating_sub(if old.is_some() { 0 } else { bytes });
        let origin = Arc::new(Origin { kind: "an unseen kernel".into(), ..Origin::default() });
        old.inspect(|&old| self.ledger.forget_far(old));
        let changes = Few::from_iter(old);
        let call = Call { origin, reads: changes.clone(), changes, ..Call::default() };
        let others = Others { before: others, peak: others };
        self.ledger.record(Made { call, operator: 0, bytes: Few::from_elem(bytes, 1), others });
        self.recipes.push(None);
        let new = self.slots.push(Slot { is_on_host, ..Slot::default() });
        if let Some(old) = old {
            self.pass_on(py, old, new, None)?;
        }
        self.install(py, new, storage, true)?;
        self.collect(py)?;
        self.account.take_others_peak();
        Ok(new)
    }

    /// The storage of `old` now holds `new`. There may be a `copy` of what it held.
    pub fn pass_on(
        &mut self,
        py: Python,
        old: ValueId,
        new: ValueId,
        copy: Option<&Storage>,
    ) -> PyResult<()> {
        self.uninstall(old);
        self.slots[new].handles = std::mem::take(&mut self.slots[old].handles);
        for &index in &self.slots[new].handles {
            self.handles[index].iter_mut().for_each(|handle| handle.value = new);
        }
        if let Some(copy) = copy {
            self.install(py, old, copy.clone_ref(py), false)?;
            self.ledger.supply(old);
            self.ledger.release(old);
        } else if self.ledger.is_irreplaceable(old) {
            self.ledger.spoil(old);
        }
        Ok(())
    }

    /// How many tensors that are not ours lie on `value`.
    pub fn users(&self, py: Python, value: ValueId) -> usize {
        let slot = &self.slots[value];
        let handles = slot.handles.iter().filter_map(|&index| self.handles[index].as_ref());
        let aliases =
            handles.filter_map(|handle| TensorFields::of(handle.tensor.as_ref()?.bind(py)));
        // Autograd may hand a node the very alias that we lent it.
        let idle = aliases.filter(|alias| !alias.is_shared()).count();
        let ours = 1 + idle + usize::from(slot.remade.is_some());
        slot.storage.as_ref().map_or(0, |storage| storage.fields().users().saturating_sub(ours))
    }

    /// Finds the values that the step's code has let go of.
    pub fn poll(&mut self, py: Python, polls_all: bool) -> PyResult<()> {
        let in_use = self.ledger.in_use();
        let young = if polls_all { 0 } else { in_use.len().saturating_sub(YOUNG) };
        let old = (0..OLD.min(young)).map(|index| (self.polls * OLD + index) % young);
        let mut released = Few::new();
        for value in old.chain(young..in_use.len()).map(|index| in_use[index]) {
            if self.users(py, value) == 0 {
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
                self.vacate(py, value);
            }
        }
        for value in forgotten.into_iter().filter(|&value| !self.ledger.is_far(value)) {
            self.slots[value].far = None;
        }
        self.account.set_values(self.ledger.resident_bytes());
        Ok(())
    }

    fn vacate(&mut self, py: Python, value: ValueId) {
        let slot = &mut self.slots[value];
        slot.is_stand_in = false;
        if let Some(source) = &mut slot.source {
            source.leaf = None;
        }
        for &index in &slot.handles {
            self.handles[index].iter_mut().for_each(|handle| handle.drop_tensor(py));
        }
        if self.uninstall(value).is_some() {
            self.account.assume(0, self.ledger.bytes(value));
        }
    }
}
