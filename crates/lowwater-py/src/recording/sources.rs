//! Tensors from outside the step. A repeat must find them as the first run did.

use std::ops::Range;

use lowwater_record::{Few, ValueId};
use pyo3::intern;
use pyo3::prelude::*;

use super::fields::{Storage, TensorFields};
use super::state::State;
use super::storages::Slot;
use super::tensors::{Stored, Window};
use super::torch::{torch, untraced};

/// A copy of so few bytes is not worth avoiding.
pub const SMALL_BYTES: usize = 64 << 10;
/// No more than a tensor that is written out in the code, as a constant is.
pub const LITERAL_BYTES: u64 = 4 << 10;
/// A copy keeps its alignment, on which the order of a kernel's sums may depend.
const ALIGNMENT: usize = 64;

/// The part of an outside storage that calls have read.
pub struct Source {
    pub span: Range<usize>,
    pub is_copy: bool,
    pub is_parameter: bool,
    /// The tensor whose version shows changes, and that version.
    pub leaf: Option<(Py<PyAny>, u64)>,
    /// Every byte has been compared since the forward ended.
    is_checked: bool,
}

impl Source {
    /// The bytes before the span that the storage which we hold lacks.
    pub fn skipped(&self) -> usize {
        if self.is_copy { self.span.start } else { 0 }
    }

    pub fn held_span(&self) -> Range<usize> {
        self.span.start - self.skipped()..self.span.end - self.skipped()
    }
}

/// The tensor that `tensor` is a view of, or itself.
pub fn base_of<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let base = tensor.getattr(intern!(tensor.py(), "_base"))?;
    Ok(if base.is_none() { tensor.clone() } else { base })
}

pub fn is_parameter(tensor: &Bound<PyAny>) -> PyResult<bool> {
    let parameter = torch(tensor.py())?.parameter_type.bind(tensor.py());
    Ok(tensor.get_type().is(parameter) || base_of(tensor)?.get_type().is_subclass(parameter)?)
}

pub fn version(tensor: &Bound<PyAny>) -> u64 {
    TensorFields::of(tensor).map_or(0, TensorFields::version)
}

fn span_of(stored: &Stored, window: &Window) -> Range<usize> {
    let (length, span) = (stored.storage().length(), window.span());
    // Columns of one matrix share a source.
    if 2 * span.len() > length { 0..length } else { span.start / ALIGNMENT * ALIGNMENT..span.end }
}

impl State {
    fn source(&self, value: ValueId) -> &Source {
        self.slots[value].source.as_ref().expect("it is listed as a source")
    }

    fn sources_on(&self, stored: &Stored) -> Few<ValueId> {
        self.by_storage.get(&stored.key()).cloned().unwrap_or_default()
    }

    /// The source that a call is about to read.
    pub fn read_source(&mut self, stored: &Stored, window: &Window) -> PyResult<ValueId> {
        let (py, span) = (stored.tensor.py(), span_of(stored, window));
        let covers = |&value: &ValueId| {
            let known = &self.source(value).span;
            known.start <= span.start && span.end <= known.end
        };
        if let Some(value) = self.sources_on(stored).into_iter().rfind(covers) {
            if !self.slots[value]
                .has_changed(py, self.is_suspect() || !self.source(value).is_parameter)?
            {
                return Ok(value);
            }
            self.suspect();
            self.ledger.spoil(value);
            self.collect(py)?;
        }

        let (base, is_on_host) = (base_of(&stored.tensor)?, stored.sort.is_on_host);
        let (is_parameter, storage) = (is_parameter(&base)?, Storage::of(&stored.tensor)?);
        let is_transient = self.written_sources.contains(&stored.key());
        // Any other tensor has autograd nodes, which may hold us.
        let is_leaf = base.getattr(intern!(py, "is_leaf"))?.is_truthy()?;
        if is_leaf && !is_transient && base.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
            self.trained.insert(base.as_ptr() as usize, base.clone().unbind());
        }
        let leaf = is_leaf.then(|| (base.clone().unbind(), version(&base)));
        let source = Source { span, is_copy: false, is_parameter, leaf, is_checked: false };
        let value = self.ledger.add_source();
        let source = Some(Box::new(source));
        self.slots.push(Slot { is_on_host, source, ..Slot::default() });
        let is_open = self.is_unproven || !is_parameter && storage.is_exposed(py)?;
        self.install(py, value, storage, is_on_host && (is_open || self.is_suspect()))?;
        if is_parameter {
            // So that it has one id, whatever becomes of the calls that read it.
            self.ledger.pin(value);
            self.parameters.push(value);
        }
        self.transient.extend(is_transient.then_some(value));
        Ok(value)
    }

    /// A call is about to write to an outside storage. Returns the sources to copy first.
    pub fn write_source(&mut self, stored: &Stored, window: &Window) -> Vec<ValueId> {
        let span = span_of(stored, window);
        self.written_sources.insert(stored.key());
        let mut to_copy = Vec::new();
        for value in self.sources_on(stored) {
            let known = self.source(value).span.clone();
            if known.start < span.end && span.start < known.end {
                match self.is_worth_copying(value, known.len()) {
                    true => to_copy.push(value),
                    false => self.ledger.spoil(value),
                }
            }
        }
        to_copy
    }

    /// Whether a root that is about to change is better copied than given up.
    pub fn is_worth_copying(&self, value: ValueId, bytes: usize) -> bool {
        self.ledger.has_readers(value)
            && (bytes <= SMALL_BYTES
                || self.ledger.cost_of_cutting(value).is_none_or(|cost| cost >= bytes as u64))
    }

    /// The sources that a call read and others can write to at any time, with the bytes of each.
    pub fn exposed(&self, py: Python, reads: &[ValueId]) -> PyResult<Vec<(ValueId, u64)>> {
        let mut found = Vec::new();
        for &value in reads {
            let slot = &self.slots[value];
            if let (Some(source), Some(storage)) = (&slot.source, &slot.storage)
                && !(source.is_parameter || source.is_copy)
                && storage.is_exposed(py)?
            {
                found.push((value, source.span.len() as u64));
            }
        }
        Ok(found)
    }

    /// The arguments of `copy_bytes` for `value`.
    pub fn bytes_to_copy(&self, py: Python, value: ValueId) -> Option<(Storage, Range<usize>)> {
        let slot = &self.slots[value];
        let storage = slot.storage.as_ref()?;
        let whole = 0..storage.fields().length();
        Some((storage.clone_ref(py), slot.source.as_ref().map_or(whole, |it| it.held_span())))
    }

    /// Repeats read `copy` from now on, and later calls read the original as a new source.
    pub fn replace_source(&mut self, value: ValueId, copy: Storage) {
        if self.uninstall(value).is_some()
            && let Some(source) = &mut self.slots[value].source
        {
            (source.is_copy, source.leaf) = (true, None);
            self.slots[value].storage = Some(copy);
        }
    }

    /// Notices sharded weights that have been freed until their backward.
    pub fn poll_transient(&mut self) {
        if self.transient.last().is_none_or(|&value| self.slots[value].is_available()) {
            return;
        }
        for value in std::mem::take(&mut self.transient) {
            if self.slots[value].is_available() {
                self.transient.push(value);
            } else if self.ledger.is_resident(value) {
                self.ledger.anchor_results_of(value);
            }
        }
    }

    /// Before control returns to the user, who may change them, takes each source's checksum.
    /// Returns those to copy: inputs that eager has no more use for, up to `most` bytes in all.
    pub fn guard_sources(&mut self, py: Python, most: u64) -> PyResult<Vec<ValueId>> {
        let mut unsaved = Vec::new();
        for value in self.slots.indices() {
            let slot = &self.slots[value];
            let (Some(source), Some(storage)) = (&slot.source, &slot.storage) else { continue };
            if source.is_copy || !self.ledger.has_readers(value) || !slot.is_available() {
                continue;
            }
            // On another device a checksum would wait for all the work that is queued.
            let print = slot.fingerprint(py, slot.is_on_host)?;
            if !slot.print.agrees_with(print) {
                self.suspect();
                self.ledger.spoil(value);
                continue;
            }
            let is_saved = self.saved_sources.contains(&storage.fields().key());
            if !source.is_parameter && (!is_saved || source.span.len() as u64 <= LITERAL_BYTES) {
                unsaved.push((source.span.len() as u64, value));
            }
            self.slots[value].print = print;
        }
        self.collect(py)?;
        unsaved.sort_unstable();
        let within = unsaved.into_iter().scan(0, |total, (bytes, value)| {
            *total += bytes;
            (*total <= most.max(SMALL_BYTES as u64)).then_some(value)
        });
        Ok(within.collect())
    }

    /// Whether `value`, which a repeat is about to read, is no longer what it was.
    pub fn is_spoilt(&mut self, py: Python, value: ValueId) -> PyResult<bool> {
        let is_suspect = self.is_suspect();
        let slot = &mut self.slots[value];
        let Some(source) = &mut slot.source else {
            return Ok(!slot.is_stand_in && slot.has_changed(py, is_suspect)?);
        };
        if source.is_copy {
            return Ok(false);
        }
        let mut is_bumped = false;
        if let Some((leaf, known)) = &mut source.leaf {
            let now = version(leaf.bind(py));
            is_bumped = std::mem::replace(known, now) != now;
        }
        let is_thorough = !std::mem::replace(&mut source.is_checked, true) || is_bumped;
        Ok(is_bumped && !slot.print.is_thorough() || slot.has_changed(py, is_thorough)?)
    }

    /// The user has had control, so each source is to be compared again.
    pub fn distrust_sources(&mut self) {
        let sources = self.slots.iter_mut().filter_map(|slot| slot.source.as_mut());
        sources.for_each(|source| source.is_checked = false);
    }
}

/// A new storage with some bytes of another.
pub fn copy_bytes(py: Python, (storage, span): (Storage, Range<usize>)) -> PyResult<Storage> {
    Storage::new(untraced(torch(py)?.copy_bytes.bind(py), (storage.object, span.start, span.end))?)
}
