//! Writes a file whole or not at all, and never over an input.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{self, Path, PathBuf};

use tempfile::NamedTempFile;

use crate::answer::BadInput;

/// Linux follows no more, and takes the rest for a loop.
const MAX_LINKS: usize = 40;

/// A destination that was found usable before the work began.
pub struct OutputFile<'a> {
    given: &'a Path,
    /// The regular file to replace, with links followed. A device or a pipe has none.
    target: Option<PathBuf>,
}

impl<'a> OutputFile<'a> {
    /// Refuses a path that cannot be written or that is one of `inputs`. Leaves nothing on disk.
    pub fn reserve(given: &'a Path, inputs: &[PathBuf]) -> Result<Self, BadInput> {
        let target = target_of(given).map_err(|error| cannot_write(given, &error))?;
        if let Some(target) = &target {
            if inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == *target)) {
                return Err(BadInput::in_file(
                    given,
                    "is also an input; name another file to write",
                ));
            }
            draft_beside(target).map_err(|error| cannot_write(given, &error))?;
        }
        Ok(Self { given, target })
    }

    /// The same for a command's two outputs, of which neither may replace the other.
    pub fn reserve_both(
        paths: [Option<&'a Path>; 2],
        inputs: &[PathBuf],
    ) -> Result<[Option<Self>; 2], BadInput> {
        let [first, second] = paths.map(|path| path.map(|path| Self::reserve(path, inputs)));
        match [first.transpose()?, second.transpose()?] {
            [Some(first), Some(second)]
                if first.target.is_some() && first.target == second.target =>
            {
                Err(BadInput::in_file(
                    second.given,
                    "is also the output; name another file to write",
                ))
            }
            files => Ok(files),
        }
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
        self.fill(fill).map_err(|error| cannot_write(self.given, &error))
    }

    fn fill(&self, fill: impl FnOnce(&mut fs::File) -> io::Result<()>) -> io::Result<()> {
        match &self.target {
            Some(target) => replace(target, fill),
            None => fill(&mut fs::File::create(self.given)?),
        }
    }
}

/// Writes a file as the command does: whole or not at all, and through any link. An error names it.
pub fn write_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    target_of(path)
        .and_then(|target| OutputFile { given: path, target }.fill(|file| file.write_all(contents)))
        .map_err(|error| io::Error::new(error.kind(), cannot_write(path, &error).0))
}

/// Refuses a folder that cannot be made or written in. Leaves nothing on disk.
pub fn require_folder(given: &Path) -> Result<(), BadInput> {
    let nearest = given.ancestors().find(|path| path.symlink_metadata().is_ok());
    let nearest = nearest.unwrap_or(Path::new("."));
    if !nearest.is_dir() {
        return Err(BadInput::in_file(nearest, "is not a folder"));
    }
    draft_in(nearest).map(drop).map_err(|error| cannot_write(given, &error))
}

fn target_of(given: &Path) -> io::Result<Option<PathBuf>> {
    let refuse = |kind, cause| Err(io::Error::new(kind, cause));
    if given.is_dir() || given.to_string_lossy().ends_with(path::is_separator) {
        return refuse(ErrorKind::IsADirectory, "it is a folder; name a file to write");
    }
    match given.metadata() {
        Ok(old) if !old.is_file() => Ok(None),
        // Renaming asks only for the folder's permission.
        Ok(old) if old.permissions().readonly() => {
            refuse(ErrorKind::PermissionDenied, "it is read-only")
        }
        Ok(_) => given.canonicalize().map(Some),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        Err(_) => {
            let follow = |link: &PathBuf| Some(link.with_file_name(link.read_link().ok()?));
            let links = std::iter::successors(Some(path::absolute(given)?), follow);
            let place =
                |new: PathBuf| Some(new.parent()?.canonicalize().ok()?.join(new.file_name()?));
            match links.take(MAX_LINKS + 1).last().and_then(place) {
                None => refuse(ErrorKind::NotFound, "its folder does not exist"),
                target => Ok(target),
            }
        }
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
    draft_in(target.parent().unwrap_or(target))
}

fn draft_in(folder: &Path) -> io::Result<NamedTempFile> {
    // `create_new` gives the usual permissions, where a temporary file's would be private.
    tempfile::Builder::new().prefix(".lowwater").make_in(folder, |path| fs::File::create_new(path))
}

fn cannot_write(path: &Path, error: &io::Error) -> BadInput {
    BadInput::in_file(path, format!("cannot write: {error}"))
}
