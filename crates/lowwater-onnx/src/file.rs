//! A model's file, held open so that every later read finds the same model.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::Mmap;

use crate::data::read_range;
use crate::proto::{self, Source};
use crate::{
    Dims, Folder, Metadata, Model, OnnxError, Runner, Signature, TensorType, Trace, resolve,
};

/// An ONNX file. It may be moved, replaced or deleted once it is open, but not written to.
#[derive(Debug)]
pub struct ModelFile {
    path: PathBuf,
    /// A model that was given as bytes may have none.
    folder: Option<Arc<Folder>>,
    contents: Contents,
}

#[derive(Debug)]
enum Contents {
    /// With its stamp when it was opened.
    File(File, Stamp),
    /// What the caller gave, or all that a pipe did, since that cannot be read again.
    Bytes(Vec<u8>),
}

impl ModelFile {
    /// Opens the file at `path`, and parses nothing yet.
    pub fn open(path: impl AsRef<Path>) -> Result<Arc<Self>, OnnxError> {
        let path = std::path::absolute(path)?;
        let mut file = File::open(&path)?;
        let contents = if file.metadata()?.is_file() {
            let stamp = stamp(&file)?;
            Contents::File(file, stamp)
        } else {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            Contents::Bytes(bytes)
        };
        Ok(Arc::new(Self { folder: Some(Arc::new(Folder::of(&path))), path, contents }))
    }

    /// A serialised model. Weights that it does not hold are in `folder`.
    pub fn from_bytes(bytes: Vec<u8>, folder: Option<&Path>) -> Result<Arc<Self>, OnnxError> {
        let path = PathBuf::from("<bytes>");
        let within = folder.map(|folder| std::path::absolute(folder.join(&path))).transpose()?;
        let folder = within.map(|model| Arc::new(Folder::of(&model)));
        Ok(Arc::new(Self { path, folder, contents: Contents::Bytes(bytes) }))
    }

    /// Where it was when it was opened, or `<bytes>`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The whole model, if it is in memory and not in a file.
    pub fn bytes(&self) -> Option<&[u8]> {
        match &self.contents {
            Contents::Bytes(bytes) => Some(bytes),
            Contents::File(..) => None,
        }
    }

    /// What it declares of its inputs and outputs.
    pub fn signature(self: &Arc<Self>) -> Result<Signature, OnnxError> {
        self.with_source(|source| Ok(Signature::of(&proto::model(source)?)))
    }

    /// The other files that hold its weights, those of every branch among them.
    pub fn weight_files(self: &Arc<Self>) -> Result<BTreeSet<PathBuf>, OnnxError> {
        self.with_source(|source| Ok(proto::model(source)?.weight_files()))
    }

    /// What it says of itself.
    pub fn metadata(self: &Arc<Self>) -> Result<Metadata, OnnxError> {
        self.with_source(proto::metadata)
    }

    /// The model at the given sizes. None of its weights is read.
    pub fn model(self: &Arc<Self>, dims: &Dims) -> Result<Model, OnnxError> {
        self.with_source(|source| resolve::model(&proto::model(source)?, dims))
    }

    /// Reads the model for inputs of these names and types, which may replace initializers.
    /// `runner` computes every stage but the last, and no declared shape is trusted. `dims` is only
    /// checked for names that the model lacks.
    pub fn trace(
        self: &Arc<Self>,
        dims: &Dims,
        inputs: &[(&str, &TensorType)],
        runner: &mut dyn Runner,
    ) -> Result<Trace, OnnxError> {
        self.with_source(|source| resolve::trace(&proto::model(source)?, dims, inputs, runner))
    }

    fn with_source<T>(
        self: &Arc<Self>,
        read: impl for<'a> FnOnce(&'a Source<'a>) -> Result<T, OnnxError>,
    ) -> Result<T, OnnxError> {
        let map;
        let bytes = match &self.contents {
            Contents::Bytes(bytes) => &bytes[..],
            Contents::File(file, opened) => {
                require_unchanged(file, opened)?;
                // SAFETY: the map is only read, and only during this call. As with any mapped
                // file, another process must not change it meanwhile.
                map = unsafe { Mmap::map(file)? };
                &map[..]
            }
        };
        if bytes.get(4..8) == Some(b"ORTM") {
            let cause = "is in ONNX Runtime's own format, whose shapes are not read";
            return Err(OnnxError::shapeless("the model", cause));
        }
        read(&Source { bytes, file: self.clone(), folder: self.folder.clone() })
    }

    pub(crate) fn read_at(&self, offset: u64, target: &mut [u8]) -> io::Result<()> {
        match &self.contents {
            Contents::File(file, opened) => {
                require_unchanged(file, opened).and_then(|()| read_range(file, offset, target))
            }
            Contents::Bytes(bytes) => {
                bytes.get(offset as usize..).unwrap_or_default().read_exact(target)
            }
        }
    }
}

impl PartialEq for ModelFile {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || self.path == other.path
                && match (&self.contents, &other.contents) {
                    (Contents::File(_, ours), Contents::File(_, theirs)) => ours == theirs,
                    (Contents::Bytes(ours), Contents::Bytes(theirs)) => ours == theirs,
                    _ => false,
                }
    }
}

/// A file's size and its last change.
type Stamp = (u64, Option<SystemTime>);

fn require_unchanged(file: &File, opened: &Stamp) -> io::Result<()> {
    let cause = "the file has been written to since it was opened";
    if stamp(file)? == *opened { Ok(()) } else { Err(io::Error::other(cause)) }
}

fn stamp(file: &File) -> io::Result<Stamp> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}
