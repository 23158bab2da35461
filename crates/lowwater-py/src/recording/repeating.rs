//! Makes dropped values again.

use std::sync::Arc;

use lowwater_record::{CallId, Few, ValueId};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;

use super::arguments::{Recipe, flatten};
use super::fields::Storage;
use super::sources::copy_bytes;
use super::state::{Shared, State};
use super::tensors::Window;
use super::torch::{torch, untraced};
use super::transfers::{reload, reload_ahead};

/// The step asks for something saved. Runs the repeats that are due, and has the handle's value
/// resident and in use.
pub fn restore(py: Python, shared: &Shared, handle: Option<usize>) -> PyResult<()> {
    let mut state = shared.lock(py);
    let others = state.end_moment(py, false)?;
    let value = handle.map(|index| state.handle(index).value);
    state.ledger.begin_unpack(value, others);
    drop(state);

    let mut guard = None;
    let planned = make_planned(py, shared, &mut guard);
    value.inspect(|&value| shared.lock(py).ledger.pin(value));
    let outcome =
        planned.and_then(|()| value.map_or(Ok(()), |v| demand(py, shared, v, &mut guard)));
    let outcome = outcome.and_then(|()| reload_ahead(py, shared));
    let closed = close(guard);

    let mut state = shared.lock(py);
    let given = value.filter(|&value| state.ledger.is_resident(value));
    state.ledger.end_unpack(given);
    value.inspect(|&value| state.ledger.unpin(value));
    state.collect(py)?;
    outcome?;
    closed?;
    if let Some(value) = value.filter(|_| given.is_none()) {
        return Err(state.lost(value));
    }
    if state.gauge.is_some() {
        let bytes = state.ledger.expected_of_latest().unwrap_or(state.backward_bytes);
        state.evict_for(py, bytes)?;
    }
    state.account.take_others_peak();
    Ok(())
}

/// Makes what a plan that was taken up midway would have kept.
pub fn catch_up(py: Python, shared: &Shared) -> PyResult<()> {
    if !shared.lock(py).ledger.is_behind_in_forward() {
        return Ok(());
    }
    let mut guard = None;
    let outcome = make_planned(py, shared, &mut guard);
    close(guard)?;
    shared.lock(py).account.take_others_peak();
    outcome
}

/// It keeps autocast and the like away, from the first repeat on.
type Guard<'py> = Option<Bound<'py, PyAny>>;

fn close(guard: Guard) -> PyResult<()> {
    let guard = guard.filter(|it| !it.is_none());
    guard.map_or(Ok(()), |it| untraced(&it.getattr(intern!(it.py(), "close"))?, ()).map(drop))
}

fn make_planned<'py>(py: Python<'py>, shared: &Shared, guard: &mut Guard<'py>) -> PyResult<()> {
    loop {
        let Some(targets) = shared.lock(py).ledger.next_targets() else { return Ok(()) };
        make(py, shared, &targets, guard)?;
    }
}

fn demand<'py>(
    py: Python<'py>,
    shared: &Shared,
    value: ValueId,
    guard: &mut Guard<'py>,
) -> PyResult<()> {
    let mut state = shared.lock(py);
    let (is_resident, is_rehearsing) =
        (state.ledger.is_resident(value), state.ledger.is_rehearsing());
    if state.ledger.writer(value).is_none() {
        if is_resident && state.is_spoilt(py, value)? {
            state.ledger.spoil(value);
        }
        return Ok(());
    }
    drop(state);
    match (is_resident, is_rehearsing) {
        (true, _) => {}
        (false, true) => stand_in_for(py, shared, value)?,
        (false, false) => make(py, shared, &[value], guard)?,
    }
    shared.lock(py).await_reload(py, value)
}

/// A rehearsal needs a value's size and not its contents.
fn stand_in_for(py: Python, shared: &Shared, value: ValueId) -> PyResult<()> {
    let (bytes, device) = shared.lock(py).prepare_storage(py, value)?;
    let zeros = untraced(torch(py)?.zero_bytes.bind(py), (bytes, device))?;
    let mut state = shared.lock(py);
    state.put_on(value, Storage::new(zeros)?);
    state.slots[value].is_stand_in = true;
    state.supply(py, value)
}

fn make<'py>(
    py: Python<'py>,
    shared: &Shared,
    targets: &[ValueId],
    guard: &mut Guard<'py>,
) -> PyResult<()> {
    let chain = shared.lock(py).chain(py, targets)?;
    let mut calls = chain.into_iter();
    let outcome = calls.by_ref().try_for_each(|call| {
        let mut repeat = || {
            if guard.is_none() {
                *guard = Some(untraced(torch(py)?.as_recorded.bind(py), ())?);
            }
            repeat(py, shared, call)
        };
        repeat().inspect_err(|_| shared.lock(py).ledger.abandon(call))
    });
    let mut state = shared.lock(py);
    calls.for_each(|call| state.ledger.abandon(call));
    state.collect(py)?;
    drop(state);
    outcome.and_then(|()| targets.iter().try_for_each(|&value| reload(py, shared, value)))
}

fn repeat(py: Python, shared: &Shared, id: CallId) -> PyResult<()> {
    let call = shared.lock(py).ledger.call(id).clone();
    call.reads.iter().try_for_each(|&value| reload(py, shared, value))?;
    let mut state = shared.lock(py);
    call.reads.iter().try_for_each(|&value| state.await_reload(py, value))?;
    let recipe = state.recipe(id)?;
    if state.gauge.is_some() {
        let results: u64 = call.writes.iter().map(|&value| state.ledger.bytes(value)).sum();
        state.evict_for(py, results + call.workspace)?;
    }
    let (mut destroyed, mut to_copy) = (Vec::new(), Vec::new());
    for &old in &call.changes {
        let bytes = state.bytes_to_copy(py, old).ok_or_else(|| state.lost(old))?;
        state.await_offload(py, old);
        destroyed.extend(state.ledger.may_destroy(old).then_some(old));
        to_copy.push(bytes);
    }
    drop(state);

    let mut changed = Vec::new();
    for (old, bytes) in call.changes.iter().zip(to_copy) {
        let storage = if destroyed.contains(old) { bytes.0 } else { copy_bytes(py, bytes)? };
        changed.push((storage, None));
    }
    let (args, kwargs) = recipe.bind(py, &mut |value, window| {
        let Some(index) = call.changes.iter().position(|&old| old == value) else {
            return shared.lock(py).window_on(py, value, window);
        };
        let tensor = match destroyed.contains(&value) {
            true => shared.lock(py).window_on(py, value, window)?,
            false => window.on(py, &changed[index].0, 0)?,
        };
        changed[index].1 = Some(tensor.clone().unbind());
        Ok(tensor)
    })?;
    let outcome = recipe.run(args, kwargs);
    let mut returned = Few::new();
    flatten(&outcome.inspect_err(|_| shared.lock(py).ledger.discard(&destroyed))?, &mut returned);
    let fresh = recipe.places.iter().map(|&place| &returned[place]);
    let fresh = fresh.map(|tensor| Ok((Storage::of(tensor)?, Some(tensor.clone().unbind()))));
    let mut results = fresh.collect::<PyResult<Vec<_>>>()?;
    results.extend(changed);
    drop(returned);

    let mut state = shared.lock(py);
    let is_thorough = state.is_suspect();
    for (&value, (storage, _)) in call.writes.iter().zip(&results) {
        if storage.fields().length() != state.slots[value].length {
            state.ledger.discard(&destroyed);
            let kind = &call.origin.kind;
            return Err(PyRuntimeError::new_err(format!(
                "{kind} ({}) gave a result of another size when it was repeated. Was a setting of \
                 torch changed between the forward and the backward?",
                call.origin.line
            )));
        }
    }
    destroyed.iter().for_each(|&old| drop(state.uninstall(old)));
    for (&value, (storage, tensor)) in call.writes.iter().zip(results) {
        if !state.ledger.is_resident(value) {
            // A view would also hold its base, which would pass for a user.
            state.slots[value].remade = tensor.filter(|_| storage.fields().users() == 2);
            state.install(py, value, storage, is_thorough)?;
            let is_in_place = call.updates().any(|it| it.1 == value && destroyed.contains(&it.0));
            state.account.assume(state.ledger.bytes(value) * u64::from(!is_in_place), 0);
        }
    }
    state.ledger.repeated(id, &destroyed);
    state.collect(py)
}

impl State {
    pub fn recipe(&self, call: CallId) -> PyResult<Arc<Recipe>> {
        self.recipes[call].clone().ok_or_else(|| self.lost(self.ledger.call(call).writes[0]))
    }

    /// The calls that make `targets`, from operands that are as they were.
    fn chain(&mut self, py: Python, targets: &[ValueId]) -> PyResult<Vec<CallId>> {
        loop {
            let room = self.allowance(0).saturating_sub(self.account.others());
            let slots = &self.slots;
            let is_available = |value: ValueId| slots[value].is_available();
            let chain = self.ledger.chain(targets, room, is_available);
            let mut operands: Vec<_> =
                chain.iter().flat_map(|&call| self.ledger.call(call).reads.clone()).collect();
            operands.sort_unstable();
            operands.dedup();
            operands.retain(|&value| self.ledger.is_resident(value));
            let mut spoilt = Vec::new();
            for value in operands {
                if let Err(error) = self.await_reload(py, value) {
                    chain.into_iter().for_each(|call| self.ledger.abandon(call));
                    return Err(error);
                }
                spoilt.extend(self.is_spoilt(py, value)?.then_some(value));
            }
            if spoilt.is_empty() {
                self.ledger.chain_chosen();
                self.collect(py)?;
                return Ok(chain);
            }
            self.suspect();
            chain.into_iter().for_each(|call| self.ledger.abandon(call));
            for value in spoilt {
                if self.ledger.is_root(value) {
                    self.changed = self.ledger.first_reader(value).or(self.changed);
                }
                self.ledger.spoil(value);
            }
            self.collect(py)?;
        }
    }

    /// A new tensor on a resident value.
    pub fn window_on<'py>(
        &self,
        py: Python<'py>,
        value: ValueId,
        window: &Window,
    ) -> PyResult<Bound<'py, PyAny>> {
        let slot = &self.slots[value];
        let storage = slot.storage.as_ref().ok_or_else(|| self.lost(value))?;
        let aliases = slot.handles.iter().filter_map(|&index| self.handle(index).tensor.as_ref());
        let leaf = slot.source.as_ref().and_then(|source| Some(&source.leaf.as_ref()?.0));
        if let Some(other) = slot.remade.iter().chain(aliases).chain(leaf).next()
            && let Some(tensor) = window.beside(other.bind(py), storage)?
        {
            return Ok(tensor);
        }
        window.on(py, storage, slot.source.as_ref().map_or(0, |source| source.skipped()))
    }

    fn lost(&self, value: ValueId) -> PyErr {
        let call = self.changed.or(self.ledger.writer(value));
        let reader = call.map(|call| &self.ledger.call(call).origin);
        let reader =
            reader.map_or("a deferred result".into(), |it| format!("{} ({})", it.kind, it.line));
        PyRuntimeError::new_err(format!(
            "one of the variables needed for gradient computation has been modified by an inplace \
             operation: a tensor behind {reader} was changed or freed after the forward read it, \
             and a result that was dropped cannot be made again without it"
        ))
    }
}
