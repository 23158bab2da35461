//! Sends values to the far place, and fetches them back.

use lowwater_record::ValueId;
use pyo3::intern;
use pyo3::prelude::*;

use super::fields::Storage;
use super::state::{Shared, State};
use super::torch::{torch, untraced};

/// A value's far copy.
pub struct Far {
    parcel: Py<PyAny>,
    /// The transfer that is under way, and whether it fills the value's storage.
    transit: Option<(Py<PyAny>, bool)>,
}

fn call<'py>(
    owner: &Py<PyAny>,
    method: &Bound<'py, pyo3::types::PyString>,
    args: impl pyo3::call::PyCallArgs<'py>,
) -> PyResult<Py<PyAny>> {
    untraced(&owner.bind(method.py()).getattr(method)?, args).map(Bound::unbind)
}

/// Starts to bring `value` back, unless it is resident or has no far copy.
pub fn reload(py: Python, shared: &Shared, value: ValueId) -> PyResult<()> {
    let mut state = shared.lock(py);
    if state.ledger.is_resident(value) || !state.ledger.is_far(value) {
        return Ok(());
    }
    let (bytes, device) = state.prepare_storage(py, value)?;
    drop(state);
    let storage = untraced(torch(py)?.empty_bytes.bind(py), (bytes, device))?;

    let mut state = shared.lock(py);
    let Some(far) = &mut state.slots[value].far else { return Ok(()) };
    far.transit = Some((call(&far.parcel, intern!(py, "read"), (&storage,))?, true));
    state.put_on(value, Storage::new(storage)?);
    state.supply(py, value)
}

/// Without a plan, a backward fetches what it will soon want while it has the room.
pub fn reload_ahead(py: Python, shared: &Shared) -> PyResult<()> {
    let mut state = shared.lock(py);
    let Some(value) = state.ledger.due_from_far() else { return Ok(()) };
    let needed = state.account.live() + state.ledger.bytes(value) + state.backward_bytes;
    let has_room = needed <= state.allowance(0);
    drop(state);
    if has_room { reload(py, shared, value) } else { Ok(()) }
}

impl State {
    pub fn start_offload(&mut self, py: Python, value: ValueId) {
        let slot = &self.slots[value];
        let storage = slot.storage.as_ref().filter(|_| !slot.is_stand_in);
        let (Some(place), Some(storage)) = (&self.place, storage) else {
            return self.ledger.forget_far(value);
        };
        let started = call(place, intern!(py, "reserve"), (slot.length,)).and_then(|parcel| {
            let transit = Some((call(&parcel, intern!(py, "write"), (&storage.object,))?, false));
            Ok(Far { parcel, transit })
        });
        match started {
            Ok(far) => self.slots[value].far = Some(far),
            Err(error) => self.give_up_far(value, error),
        }
    }

    /// The value stays near. This may be inside a kernel, so the step's next event raises.
    fn give_up_far(&mut self, value: ValueId, error: PyErr) {
        self.ledger.set_far(None);
        self.ledger.forget_far(value);
        self.ledger.supply(value);
        self.failure.get_or_insert(error);
    }

    fn wait(&mut self, py: Python, value: ValueId, for_reload: bool) -> PyResult<()> {
        let far = self.slots[value].far.as_mut();
        match far.and_then(|far| far.transit.take_if(|transit| transit.1 == for_reload)) {
            Some((transit, _)) => call(&transit, intern!(py, "wait"), ()).map(drop),
            None => Ok(()),
        }
    }

    /// Waits until `value` may be read.
    pub fn await_reload(&mut self, py: Python, value: ValueId) -> PyResult<()> {
        self.wait(py, value, true).inspect_err(|_| {
            self.uninstall(value);
            self.ledger.spoil(value);
        })
    }

    /// Waits until its storage may be changed or freed. Returns false if it must stay after all.
    pub fn await_offload(&mut self, py: Python, value: ValueId) -> bool {
        self.wait(py, value, false).map_err(|error| self.give_up_far(value, error)).is_ok()
    }
}
