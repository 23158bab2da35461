//! What the caller asks of a computation, and the threads that it runs on.

use std::num::NonZeroUsize;
use std::str::FromStr;
use std::sync::atomic::AtomicBool;

use crate::{Error, Metric};

/// The options of [`spanning_tree`](crate::spanning_tree). Only `k` and `metric` change the result.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// A point's core distance is that to its `k`-th nearest point, counting itself. An edge weighs
    /// the most of its length and its ends' core distances, so 1 gives the plain tree.
    pub k: usize,
    /// How lengths are measured.
    pub metric: Metric,
    /// Where the tree is found.
    pub device: Device,
    /// The most threads to use. By default, as many as there are cores.
    pub threads: Option<NonZeroUsize>,
    /// Setting this flag ends the call with [`Error::Cancelled`].
    pub cancel: Option<&'a AtomicBool>,
    /// Called often, from any thread, with about the share of the work that is done.
    pub progress: Option<&'a (dyn Fn(f64) + Sync)>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        let (metric, device) = Default::default();
        Self { k: 1, metric, device, threads: None, cancel: None, progress: None }
    }
}

impl Options<'_> {
    pub(crate) fn check_k(&self, points: usize) -> Result<(), Error> {
        (1..=points).contains(&self.k).then_some(()).ok_or(Error::Neighbours { k: self.k, points })
    }

    /// Runs `work` on as many threads as so many coordinates can keep busy.
    pub(crate) fn on_threads<R: Send>(
        &self,
        coordinates: usize,
        work: impl FnOnce() -> Result<R, Error> + Send,
    ) -> Result<R, Error> {
        const COORDINATES_PER_THREAD: usize = 2048;
        let cores = || std::thread::available_parallelism().ok();
        let useful = coordinates.div_ceil(COORDINATES_PER_THREAD).max(1);
        let threads = self.threads.or_else(cores).map_or(1, NonZeroUsize::get).min(useful);
        // A pool of its own leaves no thread behind, so a process may fork afterwards.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        pool.map_err(|error| Error::Threads(error.to_string()))?.install(work)
    }
}

/// Where a spanning tree is found. Both give the same edges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The processor's cores.
    #[default]
    Cpu,
    /// A graphics card, through Vulkan. It needs the crate's `gpu` feature.
    Gpu,
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu),
            _ => Err("write cpu or gpu"),
        }
    }
}
