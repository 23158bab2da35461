//! New contents for files, kept beside them until all are whole, and removed if a signal comes.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::{NamedTempFile, TempPath};

/// The drafts that a signal must remove, if they are still there. It waits for this lock.
static DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
/// Watching starts with the first draft. Until then, signals keep their usual effect.
static IS_TO_WATCH: AtomicBool = AtomicBool::new(false);

/// A whole file that has yet to replace its target. Dropping it removes it.
pub struct Draft {
    path: TempPath,
    target: PathBuf,
}

impl Draft {
    /// Renaming is atomic only within one file system, so it lies in the target's folder.
    pub fn new(target: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<Self> {
        if IS_TO_WATCH.swap(false, Relaxed) {
            // Without the watcher the file is still written whole.
            let _ = watch_signals();
        }
        let mut drafts = drafts();
        let mut file = temporary_in(target.parent().unwrap_or(target))?;
        drafts.push(file.path().into());
        drop(drafts);
        if let Ok(old) = target.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        fill(file.as_file_mut())?;
        file.as_file().sync_all()?;
        Ok(Self { path: file.into_temp_path(), target: target.into() })
    }

    /// Replaces the targets, with no signal in between. An error comes with its target.
    pub fn commit(all: impl IntoIterator<Item = Self>) -> Result<(), (PathBuf, io::Error)> {
        let mut drafts = drafts();
        for Self { path, target } in all {
            drafts.retain(|other| *other != *path);
            path.persist(&target).map_err(|fault| (target, fault.error))?;
        }
        Ok(())
    }
}

/// An empty file that is removed when dropped.
pub fn temporary_in(folder: &Path) -> io::Result<NamedTempFile> {
    // `create_new` gives the usual permissions, where a temporary file's would be private.
    tempfile::Builder::new().prefix(".lowwater").make_in(folder, |path| File::create_new(path))
}

/// Makes SIGINT and SIGTERM remove half-written files before they end the process. Only a program
/// that has no handlers of its own should call it.
pub fn clean_up_on_signals() {
    IS_TO_WATCH.store(true, Relaxed);
}

fn drafts() -> MutexGuard<'static, Vec<PathBuf>> {
    DRAFTS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_signals() -> io::Result<()> {
    #[cfg(unix)]
    {
        use signal_hook::consts::{SIGINT, SIGTERM};
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
        std::thread::Builder::new().spawn(move || {
            for signal in signals.forever() {
                let drafts = drafts();
                drafts.iter().for_each(|path| drop(std::fs::remove_file(path)));
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        })?;
    }
    Ok(())
}
