//! Works on another thread, so that Python's can report progress and hear Ctrl-C.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;

const POLL_PERIOD: Duration = Duration::from_millis(50);

/// Gives `work` a flag that asks it to stop, and a function to call with the share that is done.
/// An exception from a signal handler or from `progress` sets the flag, and is passed on.
pub fn run<T: Send>(
    py: Python,
    progress: Option<&Bound<PyAny>>,
    work: impl FnOnce(&AtomicBool, &(dyn Fn(f64) + Sync)) -> T + Send,
) -> PyResult<T> {
    let (cancel, is_done) = (AtomicBool::new(false), AtomicBool::new(false));
    // The bits of floats that are not negative sort as the floats do.
    let share_bits = AtomicU64::new(0);
    let record = |share: f64| {
        share_bits.fetch_max(share.to_bits(), Relaxed);
    };
    let report = || match progress {
        Some(progress) => progress.call1((f64::from_bits(share_bits.load(Relaxed)),)).map(drop),
        None => Ok(()),
    };
    let caller = thread::current();
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, || {
            let result = work(&cancel, &record);
            is_done.store(true, Relaxed);
            caller.unpark();
            result
        })?;
        let mut heard = Ok(());
        while heard.is_ok() && !is_done.load(Relaxed) && !worker.is_finished() {
            py.detach(|| thread::park_timeout(POLL_PERIOD));
            heard = py.check_signals().and_then(|()| report());
        }
        cancel.store(heard.is_err(), Relaxed);
        let result = py.detach(|| worker.join());
        heard?;
        Ok(result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
