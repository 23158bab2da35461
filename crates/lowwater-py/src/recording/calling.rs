//! Runs a kernel call for the first time, and records it.

use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;

use lowwater_record::{Call, Few, Made, Origin, Others, ValueId, Work};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyWeakrefReference};
use rustc_hash::{FxBuildHasher, FxHasher};

use super::arguments::{Argument, Recipe, flatten};
use super::fields::{Storage, TensorFields};
use super::operands::Operands;
use super::operators::{Operator, Sightings};
use super::recorder::Recorder;
use super::sources::{LITERAL_BYTES, SMALL_BYTES, copy_bytes};
use super::state::{Shared, State};
use super::storages::Slot;
use super::tensors::Stored;
use super::torch::{torch, untraced};

/// Picking from an input this many times larger than the result is not repeated. Keeping the
/// result is cheaper than guarding the input.
const GATHER_RATIO: u64 = 8;
const SCALAR_BYTES: u64 = 8;
const SCALARS_KEPT: usize = 64;

/// A call as torch dispatches it.
pub struct Dispatched<'a, 'py> {
    pub function: &'a Bound<'py, PyAny>,
    pub operator: &'a Operator,
    pub args: &'a Bound<'py, PyTuple>,
    pub kwargs: Option<&'a Bound<'py, PyDict>>,
    /// Runs it once, if the dispatcher still has its arguments. It may throw a C++ exception.
    pub kernel: Option<&'a dyn Fn() -> PyResult<Bound<'py, PyAny>>>,
}

impl<'py> Dispatched<'_, 'py> {
    pub fn run_plainly(&self) -> PyResult<Bound<'py, PyAny>> {
        match self.kernel {
            Some(kernel) => kernel(),
            None => self.operator.kernel.bind(self.args.py()).call(self.args, self.kwargs),
        }
    }

    /// Whether its result may have more than `bytes`. Only a matrix product's size is worked out.
    pub fn may_exceed(&self, bytes: u64) -> bool {
        const WIDEST_ELEMENT: u64 = 8;
        let Some(at) = self.operator.factors_at.filter(|_| bytes != u64::MAX) else {
            return bytes != u64::MAX;
        };
        let [left, right] = [at, at + 1].map(|at| self.args.get_item(at).ok());
        let [left, right] = [&left, &right].map(|factor| {
            factor.as_ref().and_then(TensorFields::of).map_or(&[][..], |it| it.shape_and_stride().0)
        });
        let sizes = left.iter().rev().skip(1).chain(right.last());
        sizes.product::<usize>() as u64 * WIDEST_ELEMENT > bytes
    }

    /// Also returns the kernel that repeats it, if that is not the operator's own.
    fn run(&self) -> PyResult<(Bound<'py, PyAny>, Option<Py<PyAny>>)> {
        match &self.operator.start {
            Some(start) => {
                untraced(start.bind(self.args.py()), (self.args, self.kwargs))?.extract()
            }
            None => Ok((self.run_plainly()?, None)),
        }
    }

    fn key(&self) -> u64 {
        FxBuildHasher.hash_one(&self.operator.name)
    }

    pub fn record(&self, recorder: &Bound<'py, Recorder>) -> PyResult<Bound<'py, PyAny>> {
        let (py, shared) = (recorder.py(), &recorder.get().shared);
        let mut state = shared.lock(py);
        state.end_moment(py, false)?;
        state.poll_transient();
        let operands = self.operands(&mut state)?;
        let reads = operands.reads.clone();
        drop(state);
        let pins = scopeguard::guard(reads, |reads| {
            let mut state = shared.lock(py);
            reads.into_iter().for_each(|value| state.ledger.unpin(value));
        });
        let outcome = self.run_and_enter(recorder, operands);
        drop(pins);
        shared.lock(py).collect(py)?;
        outcome
    }

    fn run_and_enter(
        &self,
        recorder: &Bound<'py, Recorder>,
        operands: Operands<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, shared) = (recorder.py(), &recorder.get().shared);
        let state = shared.lock(py);
        let (sightings, device) = (state.sightings.clone_ref(py), state.gauge.is_some());
        let structure = state.ledger.structure_with(self.key());
        drop(state);

        for tensor in &operands.outside {
            untraced(&recorder.getattr(intern!(py, "before_change"))?, (tensor,))?;
        }
        let copies = copy_values(py, shared, &operands.to_copy)?;
        if device {
            let expected = shared.lock(py).ledger.expected_of_call();
            let bytes =
                expected.map_or_else(|| self.estimate(recorder, &sightings, &operands), Ok)?;
            shared.lock(py).make_room(py, bytes)?;
        }
        let account = &recorder.get().account;
        if self.operator.is_staged {
            account.reserve(operands.moved_bytes);
        }
        let before = account.others();
        let (result, kernel) = self.run()?;

        let fresh = self.fresh(recorder, &result, &operands)?;
        if fresh.is_empty() && operands.changes.is_empty() {
            return Ok(result);
        }
        let locate = || {
            let (module, line) = untraced(&recorder.getattr("locate")?, ())?.extract()?;
            Ok(Arc::new(Origin { kind: self.operator.name.clone(), module, line }))
        };
        let (origin, is_new) = sightings.get().origins.get_or(structure, locate)?;
        let flops = match &self.operator.flops {
            Some(flops) => {
                let count =
                    || untraced(flops.bind(py), (self.args, self.kwargs, &result))?.extract();
                sightings.get().flops.get_or(operands.shapes.finish() ^ self.key(), count)?.0
            }
            None => (0, 0),
        };
        let ran = Ran { fresh, kernel, origin, flops, before, is_new, copies };
        let (exposed, is_recognized) = self.enter(&mut shared.lock(py), operands, ran)?;
        copy_values(py, shared, &exposed)?;
        if is_recognized {
            untraced(&recorder.getattr("recognize")?, ())?;
        }
        Ok(result)
    }

    /// Room for a call that no plan knows. A meta kernel is slow, and layers repeat their sizes.
    fn estimate(
        &self,
        recorder: &Bound<'py, Recorder>,
        sightings: &Py<Sightings>,
        operands: &Operands,
    ) -> PyResult<u64> {
        let mut hasher = FxHasher::with_seed((self.key() ^ operands.moved_bytes) as usize);
        for arg in operands.args.iter().chain(operands.kwargs.iter().map(|(_, arg)| arg)) {
            arg.hash_sizes(recorder.py(), &mut hasher)?;
        }
        let call = (self.function, self.args, self.kwargs);
        let estimate = || untraced(&recorder.getattr("estimate")?, call)?.extract();
        Ok(sightings.get().estimates.get_or(hasher.finish(), estimate)?.0)
    }

    /// The tensors that it writes to, and whether they are statistics that its results ignore.
    fn written(&self) -> PyResult<(Few<Bound<'py, PyAny>>, bool)> {
        let mut written = Few::new();
        let switch = self.operator.statistics_switch;
        if switch.map(|at| self.args.get_item(at)?.is_truthy()).transpose()? != Some(false) {
            for (position, name) in &self.operator.written {
                let named = self.kwargs.map(|kwargs| kwargs.get_item(name)).transpose()?.flatten();
                if let Some(arg) = named.or_else(|| self.args.get_item(*position).ok()) {
                    flatten(&arg, &mut written);
                }
            }
        }
        Ok((written, switch.is_some()))
    }

    fn operands(&self, state: &mut State) -> PyResult<Operands<'py>> {
        let py = self.args.py();
        let (written, are_statistics) = self.written()?;
        let mut operands =
            Operands { is_unrepeatable: !self.operator.is_repeatable, ..Operands::default() };
        let mut convert = |tensor: &Bound<'py, PyAny>| {
            let is_written = written.iter().any(|other| other.is(tensor));
            match Stored::of(tensor)? {
                Some(stored) if is_written => operands.write(state, stored, are_statistics),
                Some(stored) => operands.read(state, &stored, self.operator),
                None => {
                    operands.is_unrepeatable = true;
                    Ok(Argument::Plain(py.None()))
                }
            }
        };
        let args = self.args.iter().map(|arg| Argument::of(&arg, &mut convert));
        let args = args.collect::<PyResult<_>>()?;
        let kwargs = self.kwargs.into_iter().flatten();
        let kwargs =
            kwargs.map(|(name, arg)| Ok((name.unbind(), Argument::of(&arg, &mut convert)?)));
        (operands.kwargs, operands.args) = (kwargs.collect::<PyResult<_>>()?, args);

        // A function's own buffers may be written again unseen, once this call has read them.
        let is_made_root =
            |&v: &ValueId| state.ledger.bytes(v) > LITERAL_BYTES && state.ledger.is_root(v);
        if operands.reads.iter().any(is_made_root) {
            operands.is_unrepeatable |= !torch(py)?.is_outside_function.call0(py)?.is_truthy(py)?;
        }
        state.collect(py)?;
        Ok(operands)
    }

    /// The results that are on storages of their own, each with its place among those returned.
    fn fresh(
        &self,
        recorder: &Bound<'py, Recorder>,
        result: &Bound<'py, PyAny>,
        operands: &Operands<'py>,
    ) -> PyResult<Few<(usize, Stored<'py>)>> {
        let (py, mut returned) = (result.py(), Few::new());
        let torch = torch(py)?;
        flatten(result, &mut returned);
        let mut fresh: Few<(usize, Stored)> = Few::new();
        for (place, object) in returned.iter().enumerate() {
            let is_plain = torch.is_plain_type(&object.get_type());
            let Some(stored) = is_plain.then(|| Stored::of(object)).transpose()?.flatten() else {
                continue;
            };
            if !stored.sort.is_on_host {
                recorder.get().meet_device(recorder, object)?;
            }
            let is_known = operands.keys.contains(&stored.key())
                || fresh.iter().any(|(_, other)| other.key() == stored.key());
            // Another library's operator may return a tensor that it had all along.
            let may_be_old = !self.operator.is_repeatable && stored.sort.is_on_host;
            if !is_known && (!may_be_old || recorder.get().shared.lock(py).is_unclaimed(&stored)) {
                fresh.push((place, stored));
            }
        }
        Ok(fresh)
    }

    /// Writes the call into the ledger. Returns the sources to copy, and whether the step has now
    /// matched the watched course for long enough.
    fn enter(
        &self,
        state: &mut State,
        operands: Operands<'py>,
        ran: Ran<'py>,
    ) -> PyResult<(Vec<ValueId>, bool)> {
        let (py, operator) = (self.args.py(), self.operator);
        let written = ran.fresh.iter().map(|(_, stored)| stored);
        let written: Few<_> =
            written.chain(operands.changes.iter().map(|(_, stored, _)| stored)).collect();
        let bytes: Few<_> = written.iter().map(|stored| state.charge(stored)).collect();
        let made: u64 = bytes[..ran.fresh.len()].iter().sum();
        let changes: Few<_> = operands.changes.iter().map(|&(old, ..)| old).collect();
        let replaced: u64 = changes.iter().map(|&old| state.ledger.bytes(old)).sum();

        match state.ledger.is_on_plan() {
            true => state.account.assume(made, 0),
            false => state.read_gauge(py)?,
        }
        let peak = state.account.take_others_peak().max(ran.before) + replaced;
        let peak = peak.saturating_sub(bytes.iter().sum()).max(ran.before);
        let is_from_a_table = |&value: &ValueId| {
            let source = state.slots[value].source.as_ref();
            source.is_some_and(|it| !it.is_parameter && it.span.len() as u64 > GATHER_RATIO * made)
        };
        // What others can write to is copied, unless keeping the results is cheaper.
        let mut exposed = state.exposed(py, &operands.reads)?;
        let most = (2 * (made + replaced)).max(SMALL_BYTES as u64);
        let is_unrepeatable = operands.is_unrepeatable
            || exposed.iter().any(|&(_, bytes)| bytes > most)
            || operator.gathers && operands.reads.iter().any(is_from_a_table);
        let work = self.work(state, &ran, made + operands.moved_bytes, &written);
        let call = Call {
            origin: ran.origin,
            reads: operands.reads.clone(),
            writes: Few::new(),
            changes,
            work,
            workspace: peak - ran.before,
            repeatable: !is_unrepeatable,
            is_load: operator.is_load,
        };
        let others = Others { before: ran.before, peak };
        state.ledger.record(Made { call, operator: self.key(), bytes, others });
        let wide = ran.fresh.iter().filter(|_| made > LITERAL_BYTES);
        let recipe = Recipe {
            layouts: wide.map(|(_, stored)| stored.window()).collect(),
            function: self.function.clone().unbind(),
            kernel: ran.kernel.unwrap_or_else(|| operator.kernel.clone_ref(py)),
            dtype: torch(py)?.default_dtype.call0(py)?,
            args: operands.args,
            kwargs: operands.kwargs,
            places: ran.fresh.iter().map(|&(place, _)| place).collect(),
        };
        state.recipes.push((!is_unrepeatable).then(|| Arc::new(recipe)));

        let first = state.slots.next_idx();
        for stored in &written {
            state.slots.push(Slot { is_on_host: stored.sort.is_on_host, ..Slot::default() });
        }
        for (index, &(old, _, bytes)) in operands.changes.iter().enumerate() {
            let new = first + ran.fresh.len() + index;
            state.slots[new].unwritten = state.slots[old].unwritten.saturating_sub(bytes);
            let copy = ran.copies.iter().find(|(value, _)| *value == old);
            state.pass_on(py, old, new, copy.map(|(_, copy)| copy))?;
        }
        state.is_unproven = ran.is_new;
        let is_thorough = (ran.is_new || state.is_suspect()) && !operator.leaves_unwritten;
        for (index, stored) in written.iter().enumerate() {
            state.install(py, first + index, Storage::of(&stored.tensor)?, is_thorough)?;
            if operator.leaves_unwritten {
                state.slots[first + index].unwritten = stored.storage().length() as u64;
            }
        }
        if let [(_, stored), ..] = &ran.fresh[..]
            && state.ledger.bytes(first) <= SCALAR_BYTES
        {
            state.note_scalar(&stored.tensor)?;
        }
        state.collect(py)?;
        state.account.take_others_peak();
        exposed.retain(|&(value, _)| state.ledger.has_readers(value));
        Ok((exposed.into_iter().map(|(value, _)| value).collect(), state.is_recognized(made)))
    }

    fn work(&self, state: &State, ran: &Ran, moved: u64, written: &[&Stored]) -> Work {
        let (rates, (flops, backward_flops)) = (&state.rates, ran.flops);
        let mut cost = rates.launch;
        if self.operator.is_load {
            cost += moved * rates.load;
        } else if !self.operator.leaves_unwritten {
            let is_wide = flops > 0 && rates.wide_flop > 1 && written[0].sort.itemsize >= 4;
            cost += flops * if is_wide { rates.wide_flop } else { 1 };
            cost += moved * rates.byte * self.operator.passes.min(rates.most_passes);
        }
        if self.operator.is_random && ran.kernel.is_some() {
            cost += rates.draw * written[0].window().elements();
        }
        Work { cost, flops, backward_flops }
    }
}

/// What became known as a call ran.
struct Ran<'py> {
    fresh: Few<(usize, Stored<'py>)>,
    kernel: Option<Py<PyAny>>,
    origin: Arc<Origin>,
    flops: (u64, u64),
    /// The other bytes just before it.
    before: u64,
    /// No earlier step got this far by the same calls.
    is_new: bool,
    /// The earlier versions of values that it changed, where those are still wanted.
    copies: Vec<(ValueId, Storage)>,
}

impl State {
    fn note_scalar(&mut self, tensor: &Bound<PyAny>) -> PyResult<()> {
        if self.scalars.len() >= 2 * SCALARS_KEPT {
            self.scalars.drain(..SCALARS_KEPT);
        }
        self.scalars.push(PyWeakrefReference::new(tensor)?.into_any().unbind());
        Ok(())
    }

    fn is_recognized(&mut self, made: u64) -> bool {
        let Some((course, left)) = self.watched.take() else { return false };
        let matches = self.ledger.course().begins(&course);
        self.watched = (matches && left > made).then(|| (course, left - made));
        matches && left <= made
    }
}

/// Copies values that are about to change. A source reads its copy at once; the rest are returned.
pub fn copy_values(
    py: Python,
    shared: &Shared,
    values: &[ValueId],
) -> PyResult<Vec<(ValueId, Storage)>> {
    let mut copies = Vec::new();
    for &value in values {
        let Some(bytes) = shared.lock(py).bytes_to_copy(py, value) else { continue };
        let copy = copy_bytes(py, bytes)?;
        let mut state = shared.lock(py);
        match state.slots[value].source {
            Some(_) => state.replace_source(value, copy),
            None => copies.push((value, copy)),
        }
    }
    Ok(copies)
}
