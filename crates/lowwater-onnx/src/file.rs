//! A model's file, held open so that every later read finds the same model.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::Mmap;

use crate::data::read_range;
use crate::proto::{self, ModelProto, Source};
use crate::{Dims, Model, OnnxError, Signature, resolve};

/// An ONNX file. It may be moved, replaced or deleted once it is open, but not written to.
#[derive(Debug)]
pub struct ModelFile {
    path: PathBuf,
    file: File,
    /// Its size and its last change, when it was opened.
    stamp: (u64, Option<SystemTime>),
    /// All that a pipe gave, since that cannot be read again.
    piped: Option<Vec<u8>>,
}

impl ModelFile {
    /// Opens the file at `path`, and parses nothing yet.
    pub fn open(path: impl AsRef<Path>) -> Result<Arc<Self>, OnnxError> {
        let path = std::path::absolute(path)?;
        let (mut file, mut piped) = (File::open(&path)?, None);
        if !file.metadata()?.is_file() {
            file.read_to_end(piped.insert(Vec::new()))?;
        }
        Ok(Arc::new(Self { stamp: stamp(&file)?, path, file, piped }))
    }

    /// Where it was when it was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What it declares of its inputs and outputs.
    pub fn signature(self: &Arc<Self>) -> Result<Signature, OnnxError> {
        self.with_proto(|proto| Ok(Signature::of(proto)))
    }

    /// The model at the given sizes. None of its weights is read.
    pub fn model(self: &Arc<Self>, dims: &Dims) -> Result<Model, OnnxError> {
        self.with_proto(|proto| resolve::model(proto, dims))
    }

    fn with_proto<T>(
        self: &Arc<Self>,
        read: impl FnOnce(&ModelProto) -> Result<T, OnnxError>,
    ) -> Result<T, OnnxError> {
        let folder = self.path.parent().unwrap_or(&self.path).into();
        if let Some(bytes) = &self.piped {
            return read(&proto::model(&Source { bytes, file: None, folder })?);
        }
        if stamp(&self.file)? != self.stamp {
            return Err(io::Error::other("the file has been written to since it was opened").into());
        }
        // SAFETY: the map is only read, and only during this call. As with any mapped file,
        // another process must not change it meanwhile.
        let map = unsafe { Mmap::map(&self.file)? };
        read(&proto::model(&Source { bytes: &map, file: Some(self.clone()), folder })?)
    }

    pub(crate) fn read_at(&self, offset: u64, target: &mut [u8]) -> io::Result<()> {
        read_range(&self.file, offset, target)
    }
}

impl PartialEq for ModelFile {
    fn eq(&self, other: &Self) -> bool {
        (&self.path, self.stamp) == (&other.path, other.stamp)
    }
}

fn stamp(file: &File) -> io::Result<(u64, Option<SystemTime>)> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}
