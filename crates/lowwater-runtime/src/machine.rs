//! What all plans of one session share: the weights, the arena, the threads and the fallback.

use lowwater_kernels::Workers;
use memmap2::MmapMut;

use crate::backend::Backends;
use crate::buffer::Recycler;
use crate::memory::reserve;
use crate::native::Native;
use crate::onnxruntime::OnnxRuntime;
use crate::program::Means;
use crate::weights::Weights;
use crate::{RuntimeError, Settings};

/// More threads than this are a mistake on any machine.
const MAX_THREADS: usize = 1024;

pub(crate) struct Machine {
    pub weights: Weights,
    pub arena: MmapMut,
    pub recycler: Recycler,
    pub workers: Workers,
    pub fallback: OnnxRuntime,
}

fn start_threads(threads: usize) -> Result<Workers, RuntimeError> {
    let too_many = || Err(std::io::Error::other(format!("the most is {MAX_THREADS}")));
    let workers = if threads > MAX_THREADS { too_many() } else { Workers::new(threads) };
    let action = format!("start {threads} threads");
    workers.map_err(|cause| RuntimeError::System { action, cause })
}

impl Machine {
    pub fn new(settings: &Settings) -> Result<Self, RuntimeError> {
        let workers = start_threads(settings.thread_count())?;
        let fallback = OnnxRuntime::new(settings.onnxruntime.clone(), workers.count());
        let (weights, recycler) = Default::default();
        Ok(Self { weights, arena: reserve(0, "the arena")?, recycler, workers, fallback })
    }

    pub fn means<'a>(&'a mut self, settings: &Settings<'a>) -> Means<'a> {
        let mut options = settings.planning;
        options.limits.threads = options.limits.threads.or(settings.threads);
        let backends = Backends { host: &Native, guest: &self.fallback };
        Means { backends, weights: &mut self.weights, options }
    }

    /// The arena grows to `least` bytes, and shrinks to that only if it has over `most`.
    pub fn fit_arena(&mut self, least: usize, most: Option<usize>) -> Result<(), RuntimeError> {
        if self.arena.len() < least || most.is_some_and(|most| self.arena.len() > most) {
            self.arena = reserve(least, "the arena")?;
        }
        Ok(())
    }

    /// A forked process has none of its parent's threads.
    pub fn revive_threads(&mut self) -> Result<(), RuntimeError> {
        if self.workers.is_inherited() {
            self.workers = start_threads(self.workers.count())?;
        }
        Ok(())
    }
}
