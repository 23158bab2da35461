//! Where a model's weight files may be.

use std::io;
use std::path::{Path, PathBuf};

/// The folder of a model's file.
#[derive(Debug, PartialEq)]
pub struct Folder {
    path: PathBuf,
    /// Where the model's file really is. In the Hugging Face cache, it and its weights are all
    /// links into one other folder.
    real: Option<PathBuf>,
}

impl Folder {
    pub(crate) fn of(model: &Path) -> Self {
        let real = model.canonicalize().ok().and_then(|real| Some(real.parent()?.into()));
        Self { path: model.parent().unwrap_or(model).into(), real }
    }

    /// The path of a file in it.
    pub fn join(&self, location: impl AsRef<Path>) -> PathBuf {
        self.path.join(location)
    }

    /// The location was checked as text on loading. Only the file system knows where links lead.
    pub(crate) fn confine(&self, location: &Path) -> io::Result<PathBuf> {
        let path = self.join(location).canonicalize()?;
        if !path.starts_with(self.path.canonicalize()?) && path.parent() != self.real.as_deref() {
            return Err(io::Error::other("a link leads out of the model's folder"));
        }
        if !path.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        Ok(path)
    }
}
