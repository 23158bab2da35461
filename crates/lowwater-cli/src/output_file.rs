//! Writes a file whole or not at all, and never over an input.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::answer::BadInput;

/// A destination that was found usable before the work began.
pub struct OutputFile<'a> {
    given: &'a Path,
    /// The regular file to replace, with links followed. A device or a pipe has none.
    target: Option<PathBuf>,
}

impl<'a> OutputFile<'a> {
    /// Refuses a path that cannot be written or that is one of `inputs`. Leaves nothing on disk.
    pub fn reserve(given: &'a Path, inputs: &[PathBuf]) -> Result<Self, BadInput> {
        if given.is_dir() {
            return Err(BadInput::in_file(given, "is a folder; name a file to write"));
        }
        if given.exists() && !given.is_file() {
            return Ok(Self { given, target: None });
        }
        let target = given.canonicalize().unwrap_or_else(|_| given.into());
        if inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == target)) {
            return Err(BadInput::in_file(given, "is also an input; name another file to write"));
        }
        draft_beside(&target).map_err(|error| cannot_write(given, &error))?;
        Ok(Self { given, target: Some(target) })
    }

    /// Whether writing one would replace the other.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let place = |file: &Self| {
            let target = std::path::absolute(file.target.as_ref()?).ok()?;
            Some(target.parent()?.canonicalize().ok()?.join(target.file_name()?))
        };
        place(self).is_some_and(|own| Some(own) == place(other))
    }

    /// Replaces the file with `contents` in one step.
    pub fn write(&self, contents: &[u8]) -> Result<(), BadInput> {
        self.write_with(|file| file.write_all(contents))
    }

    /// The same, for contents too large to hold: `fill` writes them.
    pub fn write_with(
        &self,
        fill: impl FnOnce(&mut fs::File) -> io::Result<()>,
    ) -> Result<(), BadInput> {
        let written = match &self.target {
            Some(target) => replace(target, fill),
            None => fs::File::create(self.given).and_then(|mut file| fill(&mut file)),
        };
        written.map_err(|error| cannot_write(self.given, &error))
    }
}

fn replace(target: &Path, fill: impl FnOnce(&mut fs::File) -> io::Result<()>) -> io::Result<()> {
    let mut draft = draft_beside(target)?;
    if let Ok(old) = target.metadata() {
        draft.as_file().set_permissions(old.permissions())?;
    }
    fill(draft.as_file_mut())?;
    draft.as_file().sync_all()?;
    draft.persist(target)?;
    Ok(())
}

/// Renaming is atomic only within one file system, hence the same folder.
fn draft_beside(target: &Path) -> io::Result<NamedTempFile> {
    let folder = target.parent().unwrap_or(Path::new("."));
    // `create_new` gives the usual permissions, where a temporary file's would be private.
    tempfile::Builder::new().prefix(".lowwater").make_in(folder, |path| fs::File::create_new(path))
}

fn cannot_write(path: &Path, error: &io::Error) -> BadInput {
    BadInput::in_file(path, format!("cannot write: {}", error.kind()))
}
