//! A progress bar that appears only on a terminal, and only for work that is slow.

use std::fs::File;
use std::io::{self, Read};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use lowwater::Limits;

const QUIET_TIME: Duration = Duration::from_secs(1);
const TICKS: u64 = 1000;

/// Runs `work` within `limits`, with a bar for the progress that it reports.
pub fn with_bar<T>(label: &'static str, limits: Limits, work: impl FnOnce(Limits) -> T) -> T {
    let progress = Progress::new(label);
    let report = |share: f64| {
        let allowed = limits.deadline.map(|end| end.saturating_duration_since(progress.started));
        let elapsed = allowed.map(|all| progress.started.elapsed().div_duration_f64(all));
        progress.report(share.max(elapsed.unwrap_or(0.0)).min(1.0));
    };
    work(Limits { progress: Some(&report), ..limits })
}

/// Draws on standard error, and clears itself when dropped.
pub struct Progress {
    label: &'static str,
    started: Instant,
    bar: OnceLock<ProgressBar>,
}

impl Progress {
    /// Starts the clock.
    pub fn new(label: &'static str) -> Self {
        Self { label, started: Instant::now(), bar: OnceLock::new() }
    }

    /// Notes that `share` of the work, from 0 to 1, is done. Any thread may call it.
    pub fn report(&self, share: f64) {
        if self.started.elapsed() >= QUIET_TIME {
            self.bar.get_or_init(|| self.new_bar()).set_position((share * TICKS as f64) as u64);
        }
    }

    fn new_bar(&self) -> ProgressBar {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent}%");
        ProgressBar::new(TICKS).with_prefix(self.label).with_style(style.expect("a fixed template"))
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.get().inspect(|bar| bar.finish_and_clear());
    }
}

/// A file that shows how much of it has been read. A pipe has no size, and shows nothing.
pub struct Watched {
    file: File,
    size: u64,
    done: u64,
    progress: Progress,
}

impl Watched {
    pub fn new(file: File) -> Self {
        let size = file.metadata().map_or(0, |metadata| metadata.len());
        Self { file, size, done: 0, progress: Progress::new("reading") }
    }
}

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.done += count as u64;
        if self.done <= self.size {
            self.progress.report(self.done as f64 / self.size as f64);
        }
        Ok(count)
    }
}
