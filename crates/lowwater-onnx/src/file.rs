//! A model's file, held open so that every later read finds the same model.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::Mmap;

use crate::data::read_range;
use crate::proto::{self, Source};
use crate::{
    Dims, Folder, Metadata, Model, Node, OnnxError, Signature, Tensor, TensorType, resolve,
};

/// An ONNX file. It may be moved, replaced or deleted once it is open, but not written to.
#[derive(Debug)]
pub struct ModelFile {
    path: PathBuf,
    /// A model that was given as bytes has none.
    folder: Option<Arc<Folder>>,
    contents: Contents,
}

#[derive(Debug)]
enum Contents {
    /// With its size and its last change, when it was opened.
    File(File, (u64, Option<SystemTime>)),
    /// What the caller gave, or all that a pipe did, since that cannot be read again.
    Bytes(Vec<u8>),
}

/// Given which of a node's outputs are used, finds the types of those, or says why it cannot.
pub type Inference<'a> = dyn Fn(&Model, &Node, &[bool]) -> Result<Vec<TensorType>, String> + 'a;

/// What a runtime may add to the reading of a model.
#[derive(Default)]
pub struct Reading<'a> {
    /// Inputs that the caller will supply although they have an initializer.
    pub overridden: BTreeSet<String>,
    /// Inputs to read as these constants. The model then does not take them.
    pub fixed: BTreeMap<String, Tensor>,
    /// After a refusal, the inputs that decide the missing shape, and would serve if fixed.
    pub deciding: RefCell<BTreeSet<String>>,
    /// Asked where neither our inference nor the file has a node's shapes.
    pub inference: Option<&'a Inference<'a>>,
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

    /// A serialised model, which must hold all its weights.
    pub fn from_bytes(bytes: Vec<u8>) -> Arc<Self> {
        Arc::new(Self { path: "<bytes>".into(), folder: None, contents: Contents::Bytes(bytes) })
    }

    /// Where it was when it was opened, or `<bytes>`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What it declares of its inputs and outputs.
    pub fn signature(self: &Arc<Self>) -> Result<Signature, OnnxError> {
        self.with_source(|source| Ok(Signature::of(&proto::model(source)?)))
    }

    /// What it says of itself.
    pub fn metadata(self: &Arc<Self>) -> Result<Metadata, OnnxError> {
        self.with_source(proto::metadata)
    }

    /// The model at the given sizes. None of its weights is read.
    pub fn model(self: &Arc<Self>, dims: &Dims) -> Result<Model, OnnxError> {
        self.model_with(dims, &Reading::default())
    }

    /// The same, with a runtime's additions.
    pub fn model_with(
        self: &Arc<Self>,
        dims: &Dims,
        reading: &Reading,
    ) -> Result<Model, OnnxError> {
        self.with_source(|source| resolve::model(&proto::model(source)?, dims, reading))
    }

    fn with_source<T>(
        self: &Arc<Self>,
        read: impl for<'a> FnOnce(&'a Source<'a>) -> Result<T, OnnxError>,
    ) -> Result<T, OnnxError> {
        let map;
        let bytes = match &self.contents {
            Contents::Bytes(bytes) => &bytes[..],
            Contents::File(file, opened) => {
                if stamp(file)? != *opened {
                    let cause = "the file has been written to since it was opened";
                    return Err(io::Error::other(cause).into());
                }
                // SAFETY: the map is only read, and only during this call. As with any mapped
                // file, another process must not change it meanwhile.
                map = unsafe { Mmap::map(file)? };
                &map[..]
            }
        };
        read(&Source { bytes, file: self.clone(), folder: self.folder.clone() })
    }

    pub(crate) fn read_at(&self, offset: u64, target: &mut [u8]) -> io::Result<()> {
        match &self.contents {
            Contents::File(file, _) => read_range(file, offset, target),
            Contents::Bytes(bytes) => {
                bytes.get(offset as usize..).unwrap_or_default().read_exact(target)
            }
        }
    }
}

impl PartialEq for ModelFile {
    fn eq(&self, other: &Self) -> bool {
        self.path == other.path
            && match (&self.contents, &other.contents) {
                (Contents::File(_, ours), Contents::File(_, theirs)) => ours == theirs,
                (Contents::Bytes(ours), Contents::Bytes(theirs)) => ours == theirs,
                _ => false,
            }
    }
}

fn stamp(file: &File) -> io::Result<(u64, Option<SystemTime>)> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}
