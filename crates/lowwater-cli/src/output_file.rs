//! Writes a file whole or not at all, and never over an input.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{self, Path, PathBuf};

use crate::answer::BadInput;
use crate::draft::{Draft, temporary_in};

/// Linux follows no more, and takes the rest for a loop.
const MAX_LINKS: usize = 40;

/// A destination that was found usable before the work began.
pub struct OutputFile<'a> {
    given: &'a Path,
    /// The regular file to replace, with links followed. A stream has none.
    target: Option<PathBuf>,
}

impl<'a> OutputFile<'a> {
    fn new(given: &'a Path, target: Option<PathBuf>) -> Self {
        // These name a file that the shell has opened, perhaps to add to it.
        let is_open = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
            .iter()
            .any(|it| given.starts_with(it));
        Self { given, target: target.filter(|_| !is_open) }
    }

    /// Refuses a path that cannot be written or that is one of `inputs`. Leaves nothing on disk.
    pub fn reserve(given: &'a Path, inputs: &[PathBuf]) -> Result<Self, BadInput> {
        let target = target_of(given).map_err(|error| cannot_write(given, &error))?;
        if target.is_some() && inputs.iter().any(|input| input.canonicalize().ok() == target) {
            return Err(BadInput::in_file(given, "is also an input; name another file to write"));
        }
        let output = Self::new(given, target);
        let folder = output.target.as_deref().and_then(Path::parent);
        folder.map(temporary_in).transpose().map_err(|error| cannot_write(given, &error))?;
        Ok(output)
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
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), BadInput> {
        self.fill(fill).map_err(|error| cannot_write(self.given, &error))
    }

    /// Has `fill` write each of `files`, by its index, and replaces none unless all are whole.
    pub fn write_all(
        files: &[Self],
        fill: impl Fn(usize, &mut dyn Write) -> io::Result<()>,
    ) -> Result<(), BadInput> {
        let drafts = files.iter().enumerate().map(|(index, file)| {
            file.draft(|out| fill(index, out)).map_err(|error| cannot_write(file.given, &error))
        });
        let drafts = drafts.collect::<Result<Vec<_>, _>>()?;
        Draft::commit(drafts.into_iter().flatten()).map_err(|(path, it)| cannot_write(&path, &it))
    }

    fn fill(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        Draft::commit(self.draft(fill)?).map_err(|(_, error)| error)
    }

    /// A stream is written at once, and has no draft.
    fn draft(
        &self,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Option<Draft>> {
        if let Some(target) = &self.target {
            return Draft::new(target, |file| fill(file)).map(Some);
        }
        // Opened anew, standard output would have its own position, and the summary would overwrite it.
        let is_stdout =
            ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].map(Path::new).contains(&self.given);
        let mut stream: Box<dyn Write> = match is_stdout {
            true => Box::new(io::stdout().lock()),
            false => Box::new(fs::File::options().append(true).open(self.given)?),
        };
        fill(&mut stream).and_then(|()| stream.flush()).map(|()| None)
    }
}

/// Writes a file as the command does: whole or not at all, and through any link. An error names it.
pub fn write_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    target_of(path)
        .and_then(|target| OutputFile::new(path, target).fill(|file| file.write_all(contents)))
        .map_err(|error| io::Error::new(error.kind(), cannot_write(path, &error).0))
}

/// Refuses a folder that cannot be made or written in. Leaves nothing on disk.
pub fn require_folder(given: &Path) -> Result<(), BadInput> {
    let nearest = given.ancestors().find(|path| path.symlink_metadata().is_ok());
    let nearest = nearest.unwrap_or(Path::new("."));
    if !nearest.is_dir() {
        return Err(BadInput::in_file(nearest, "is not a folder"));
    }
    temporary_in(nearest).map(drop).map_err(|error| cannot_write(given, &error))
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

fn cannot_write(path: &Path, error: &io::Error) -> BadInput {
    BadInput::in_file(path, format!("cannot write: {error}"))
}
