//! Threads that share out numbered tasks. Unlike a general pool's, a job allocates nothing.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Longer than the gap between two operators, since waking a thread costs more than many do.
const PATIENCE: Duration = Duration::from_micros(200);

type Job = &'static (dyn Fn() + Sync);

#[derive(Default)]
struct Board {
    /// A helper holds the read lock for as long as it uses the job.
    job: RwLock<Option<Job>>,
    jobs_posted: AtomicUsize,
    has_panicked: AtomicBool,
    is_closed: AtomicBool,
}

/// The calling thread and its helpers.
pub struct Workers {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
    is_busy: AtomicBool,
    process: u32,
}

impl Workers {
    /// Starts all but one of `threads`.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut workers = Self {
            board: Arc::default(),
            helpers: vec![],
            is_busy: false.into(),
            process: std::process::id(),
        };
        let started = Arc::new(AtomicUsize::new(1));
        for _ in 1..threads {
            let (board, started) = (workers.board.clone(), started.clone());
            workers.helpers.push(thread::Builder::new().spawn(move || {
                started.fetch_add(1, SeqCst);
                board.serve();
            })?);
        }
        // A thread allocates as it starts, which must not fall within a run.
        while started.load(SeqCst) < threads {
            thread::yield_now();
        }
        Ok(workers)
    }

    /// How many threads there are, with the caller's.
    pub fn count(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Whether this is a forked process's copy, which has none of the helpers.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Calls `task` once for each number below `count`. A call within a task stays on its thread.
    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        if count < 2 || self.helpers.is_empty() || self.is_busy.swap(true, SeqCst) {
            return (0..count).for_each(task);
        }
        let next = AtomicUsize::new(0);
        let job = || {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, SeqCst));
            let work = || indices.take_while(|&index| index < count).for_each(task);
            if catch_unwind(AssertUnwindSafe(work)).is_err() {
                self.board.has_panicked.store(true, SeqCst);
            }
        };
        // SAFETY: only the lifetime changes. The job cannot unwind, and it is taken down below
        // under the write lock, which waits for every helper that has seen it.
        self.board.post(Some(unsafe { std::mem::transmute::<&(dyn Fn() + Sync), Job>(&job) }));
        self.board.jobs_posted.fetch_add(1, SeqCst);
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
        job();
        self.board.post(None);
        self.is_busy.store(false, SeqCst);
        assert!(!self.board.has_panicked.swap(false, SeqCst), "a kernel panicked");
    }

    /// Calls `task` on pieces of `items` that are whole `unit`s, with the index of each piece's
    /// first unit. `unit_cost` is about the arithmetic operations of one.
    pub fn for_each_piece<T: Send>(
        &self,
        items: &mut [T],
        unit: usize,
        unit_cost: usize,
        task: &(dyn Fn(usize, &mut [T]) + Sync),
    ) {
        const LEAST_COST: usize = 1 << 14;
        if items.is_empty() {
            return;
        }
        let units = items.len().div_ceil(unit);
        let each = units.div_ceil(4 * self.count()).max(LEAST_COST.div_ceil(unit_cost.max(1)));
        let pieces = Mutex::new(items.chunks_mut(each * unit).enumerate());
        self.for_each(units.div_ceil(each), &|_| {
            let next = pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
            if let Some((index, piece)) = next {
                task(index * each, piece);
            }
        });
    }
}

impl Board {
    fn post(&self, job: Option<Job>) {
        let eager = spin(|| self.job.try_write().ok());
        *eager.unwrap_or_else(|| self.job.write().unwrap_or_else(PoisonError::into_inner)) = job;
    }

    fn serve(&self) {
        let mut seen = 0;
        while !self.is_closed.load(SeqCst) {
            let Some(posted) = spin(|| Some(self.jobs_posted.load(SeqCst)).filter(|&n| n != seen))
            else {
                thread::park();
                continue;
            };
            seen = posted;
            let held = self.job.read().unwrap_or_else(PoisonError::into_inner);
            if let Some(job) = *held {
                job();
            }
        }
    }
}

fn spin<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    attempt().or_else(|| {
        let started = Instant::now();
        let tries = std::iter::repeat_with(std::hint::spin_loop);
        tries.take_while(|()| started.elapsed() < PATIENCE).find_map(|()| attempt())
    })
}

impl Drop for Workers {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Their handles may by now stand for other threads.
            return self.helpers.drain(..).for_each(std::mem::forget);
        }
        self.board.is_closed.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            // A helper's panics were caught and reported with their job.
            let _ = helper.join();
        }
    }
}
