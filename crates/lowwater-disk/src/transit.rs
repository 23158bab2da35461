//! Transfers that run on another thread, in the order that they start.

use std::io::{Error, Result};
use std::process;
use std::sync::mpsc::{Receiver, Sender, channel};

type Job = Box<dyn FnOnce() + Send>;

/// A thread, which ends when this is dropped.
pub(crate) struct Lane {
    jobs: Sender<Job>,
    /// A forked child has the lane but not its thread.
    process: u32,
}

/// A transfer that has started. Dropping it waits for it too.
pub struct Transit {
    outcome: Receiver<Result<()>>,
    process: u32,
}

impl Lane {
    pub fn new(name: &str) -> Result<Self> {
        let (jobs, queue) = channel::<Job>();
        let thread = std::thread::Builder::new().name(name.into()).stack_size(256 << 10);
        thread.spawn(move || queue.into_iter().for_each(|job| job()))?;
        Ok(Self { jobs, process: process::id() })
    }

    pub fn start(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Transit {
        let (report, outcome) = channel();
        if self.process == process::id() {
            // If either send fails, the other side has gone and learns of that by itself.
            let _ = self.jobs.send(Box::new(move || drop(report.send(work()))));
        }
        Transit { outcome, process: self.process }
    }
}

impl Transit {
    /// Blocks until the transfer is over.
    pub fn wait(self) -> Result<()> {
        self.finish()
    }

    fn finish(&self) -> Result<()> {
        if self.process != process::id() {
            return Err(Error::other("a forked process cannot use its parent's offloaded tensors"));
        }
        self.outcome.recv().map_err(Error::other)?
    }
}

impl Drop for Transit {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
