//! Constant bytes, located but not read.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Folder, ModelFile, TensorType};

/// A tensor that the file holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// Its element type and shape.
    pub ty: TensorType,
    /// Its elements.
    pub data: Data,
}

/// Where some bytes are. A tensor's are dense, row-major and little-endian, and not aligned.
#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    /// Already in memory: folded results, and tensors that the file stores in another encoding.
    Memory(Arc<[u8]>),
    /// A range of the model's own file.
    Embedded {
        /// The model's file.
        file: Arc<ModelFile>,
        /// The first byte.
        offset: u64,
        /// How many bytes.
        len: usize,
    },
    /// A range of a weight file, which need not exist until it is read.
    External {
        /// The model's folder.
        folder: Arc<Folder>,
        /// The file, within that folder.
        location: PathBuf,
        /// The first byte.
        offset: u64,
        /// How many bytes.
        len: usize,
    },
    /// Integers in protocol buffers' own encoding. Any read decodes all that come before it.
    Varints {
        /// Where the encoding is.
        encoded: Box<Data>,
        /// The bytes of an integer once it is decoded.
        width: usize,
        /// How many bytes they all have then.
        len: usize,
    },
    /// Zeros, except for the listed elements.
    Sparse {
        /// How many bytes the dense tensor has.
        len: usize,
        /// The first byte of each listed element.
        starts: Arc<[usize]>,
        /// The listed elements.
        values: Arc<[u8]>,
    },
}

impl Data {
    /// How many bytes there are.
    pub fn byte_count(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::Embedded { len, .. }
            | Self::External { len, .. }
            | Self::Varints { len, .. }
            | Self::Sparse { len, .. } => *len,
        }
    }

    pub(crate) fn weight_file(&self) -> Option<PathBuf> {
        let Self::External { folder, location, .. } = self else { return None };
        Some(folder.join(location))
    }

    /// Reads all the bytes.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.byte_count())?;
        bytes.resize(self.byte_count(), 0);
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Fills `target` with the bytes from `start` on, and keeps no copy.
    pub fn read_at(&self, start: usize, target: &mut [u8]) -> io::Result<()> {
        let end = start.saturating_add(target.len());
        if end > self.byte_count() {
            return Err(io::Error::other(format!("byte {end} is past the end of the tensor")));
        }
        match self {
            Self::Memory(bytes) => target.copy_from_slice(&bytes[start..end]),
            Self::Embedded { file, offset, .. } => {
                file.read_at(offset + start as u64, target)
                    .map_err(|e| name_file(file.path(), &e))?;
            }
            Self::External { folder, location, offset, .. } => folder
                .confine(location)
                .and_then(File::open)
                .and_then(|file| read_range(&file, offset.saturating_add(start as u64), target))
                .map_err(|error| name_file(&folder.join(location), &error))?,
            Self::Varints { encoded, width, .. } => {
                let decode = |int: &[u8]| {
                    int.iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f))
                };
                let encoded = encoded.read()?;
                let ints = encoded.split_inclusive(|&byte| byte < 0x80).map(decode);
                let bytes = ints.flat_map(|int| int.to_le_bytes().into_iter().take(*width));
                target.iter_mut().zip(bytes.skip(start)).for_each(|(to, byte)| *to = byte);
            }
            Self::Sparse { starts, values, .. } => {
                target.fill(0);
                let width = values.len().checked_div(starts.len()).unwrap_or(1);
                let places = starts.iter().flat_map(|&first| first..first + width);
                for (place, &byte) in places.zip(values.iter()) {
                    if (start..end).contains(&place) {
                        target[place - start] = byte;
                    }
                }
            }
        }
        Ok(())
    }
}

pub(crate) fn read_range(file: &File, offset: u64, target: &mut [u8]) -> io::Result<()> {
    let needed = offset.saturating_add(target.len() as u64);
    // Forked processes share a file's cursor, so it must not be used where there is fork.
    #[cfg(unix)]
    let read = std::os::unix::fs::FileExt::read_exact_at(file, target, offset);
    #[cfg(not(unix))]
    let read = io::Seek::seek(&mut &*file, io::SeekFrom::Start(offset))
        .and_then(|_| io::Read::read_exact(&mut &*file, target));
    read.map_err(|error| match file.metadata().map(|metadata| metadata.len()) {
        Ok(size) if needed > size => {
            io::Error::other(format!("has {size} bytes, but a tensor ends at {needed}"))
        }
        _ => error,
    })
}

fn name_file(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
