//! Finds the values that a call reads and changes, before it runs.

use std::hash::Hash;

use lowwater_record::{Few, ValueId};
use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHasher;

use super::arguments::Argument;
use super::operators::Operator;
use super::sources::is_parameter;
use super::state::State;
use super::tensors::{Stored, Window};

/// What a call's arguments show before it runs.
#[derive(Default)]
pub struct Operands<'py> {
    pub args: Vec<Argument>,
    pub kwargs: Vec<(Py<PyAny>, Argument)>,
    pub reads: Few<ValueId>,
    /// Each value that it changes, with its storage and the bytes that it writes.
    pub changes: Vec<(ValueId, Stored<'py>, u64)>,
    /// Tensors from outside that it changes, which a refusal must put back.
    pub outside: Vec<Bound<'py, PyAny>>,
    /// Every storage that it is given.
    pub keys: Few<usize>,
    pub to_copy: Vec<ValueId>,
    pub moved_bytes: u64,
    pub shapes: FxHasher,
    pub is_unrepeatable: bool,
}

impl<'py> Operands<'py> {
    fn note(&mut self, stored: &Stored) -> Window {
        let window = stored.window();
        self.moved_bytes += window.bytes().min(stored.storage().length() as u64);
        self.keys.push(stored.key());
        window
    }

    /// It stays pinned until the call is over, since nothing else may want it yet.
    fn add_read(&mut self, state: &mut State, value: ValueId) {
        if !self.reads.contains(&value) {
            state.ledger.pin(value);
            self.reads.push(value);
        }
    }

    pub fn read(
        &mut self,
        state: &mut State,
        stored: &Stored,
        operator: &Operator,
    ) -> PyResult<Argument> {
        let py = stored.tensor.py();
        let window = self.note(stored);
        if operator.flops.is_some() {
            let is_trained = stored.tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
            (window.shape(), is_trained).hash(&mut self.shapes);
        }
        let made = state.made_on(stored);
        if made.is_none() && stored.sort.is_zeros {
            self.is_unrepeatable = true;
            return Ok(Argument::Plain(py.None()));
        }
        let value = match made.filter(|value| self.reads.contains(value)) {
            Some(value) => value,
            None => state.read(stored, &window)?,
        };
        self.add_read(state, value);
        Ok(Argument::Tensor(value, window))
    }

    pub fn write(
        &mut self,
        state: &mut State,
        stored: Stored<'py>,
        is_statistic: bool,
    ) -> PyResult<Argument> {
        let py = stored.tensor.py();
        let window = self.note(&stored);
        let bytes = window.bytes();
        self.moved_bytes += bytes;
        let Some(mut value) = state.made_on(&stored) else {
            if !state.is_unclaimed(&stored) {
                self.outside.push(stored.tensor.clone());
            }
            self.to_copy.extend(state.write_source(&stored, &window));
            self.is_unrepeatable |= !is_statistic;
            return Ok(Argument::Plain(py.None()));
        };
        if !self.reads.contains(&value) && state.slots[value].unwritten == 0 {
            value = state.verified(py, value)?;
        }
        self.add_read(state, value);
        if let Some((.., total)) = self.changes.iter_mut().find(|(old, ..)| *old == value) {
            *total += bytes;
            return Ok(Argument::Tensor(value, window));
        }
        state.await_offload(py, value);
        let is_root = state.ledger.is_root(value);
        let is_copied = match is_root {
            true if !state.ledger.is_far(value) => {
                state.is_worth_copying(value, stored.storage().length())
            }
            _ => state.ledger.plan_keeps(value),
        };
        self.is_unrepeatable |= is_root;
        self.to_copy.extend(is_copied.then_some(value));
        self.changes.push((value, stored, bytes));
        Ok(Argument::Tensor(value, window))
    }
}

impl State {
    /// For a tensor that the step allocated. A wrapper makes a weight by filling an empty tensor.
    pub fn is_weight(&self, stored: &Stored, made: Option<ValueId>) -> PyResult<bool> {
        let is_filled = |call| !self.ledger.call(call).changes.is_empty();
        let may_be_weight = made.and_then(|value| self.ledger.writer(value)).is_none_or(is_filled);
        Ok(may_be_weight && is_parameter(&stored.tensor)?)
    }

    /// The value that a tensor is on, for something that is about to read it.
    pub fn read(&mut self, stored: &Stored, window: &Window) -> PyResult<ValueId> {
        let py = stored.tensor.py();
        let made = self.made_on(stored);
        if made.is_some() || self.is_unclaimed(stored) {
            let is_weight = self.is_weight(stored, made)?;
            if !is_weight && !self.written_sources.contains(&stored.key()) {
                return match made {
                    Some(value) => self.verified(py, value),
                    None => self.claim(stored),
                };
            }
            if let Some(value) = made.filter(|&value| self.ledger.is_kept(value)) {
                return self.verified(py, value);
            }
            // A weight that was gathered for this step is its wrapper's to free and to fill again.
            made.inspect(|&value| self.ledger.spoil(value));
            self.collect(py)?;
            self.written_sources.insert(stored.key());
        }
        self.read_source(stored, window)
    }
}
