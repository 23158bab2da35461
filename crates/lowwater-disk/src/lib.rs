//! Keeps offloaded tensors in a private file, and moves them on threads of its own.
//!
//! The file never has a name, so the system removes it however the process ends.
//!
//! ```
//! let disk = lowwater_disk::Disk::new(&std::env::temp_dir())?;
//! let parcel = disk.reserve(5)?;
//! let (given, mut taken) = (*b"bytes", [0; 5]);
//! // SAFETY: each buffer outlives its transit, and nothing else touches it meanwhile.
//! unsafe {
//!     parcel.write(0, &given)?.wait()?;
//!     parcel.read(0, &mut taken)?.wait()?;
//! }
//! assert_eq!(taken, given);
//! # Ok::<(), std::io::Error>(())
//! ```

mod extents;
mod parcel;
mod transit;

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

pub use extents::{Extent, Extents};
pub use memmap2::MmapRaw;
pub use parcel::{BLOCK_BYTES, Parcel};
use transit::Lane;
pub use transit::Transit;

/// One file, with a thread that writes to it and one that reads.
pub struct Disk {
    file: File,
    extents: Arc<Extents>,
    /// The bytes that the file system has promised it.
    length: Mutex<u64>,
    writer: Lane,
    reader: Lane,
}

impl Disk {
    /// Makes the file in `folder`.
    pub fn new(folder: &Path) -> io::Result<Arc<Self>> {
        let file = tempfile::tempfile_in(folder)?;
        rustix::fs::fchmod(&file, rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR)?;
        let (writer, reader) = (Lane::new("lowwater-write")?, Lane::new("lowwater-read")?);
        let (extents, length) = (Extents::new(i64::MAX as u64), Mutex::new(0));
        Ok(Arc::new(Self { file, extents, length, writer, reader }))
    }

    /// The bytes that parcels could still take.
    pub fn free_bytes(&self) -> io::Result<u64> {
        let (system, length) = (fstatvfs(&self.file)?, *self.length.lock());
        let most = length + system.f_bavail * system.f_frsize;
        let most = most.min(getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX));
        Ok(most.saturating_sub(self.extents.used_bytes()))
    }

    /// Fails if something has cut the file short.
    pub fn verify(&self) -> io::Result<()> {
        let (found, length) = (self.file.metadata()?.len(), *self.length.lock());
        let cause = || format!("its file has been cut from {length} to {found} bytes");
        (found >= length).then_some(()).ok_or_else(|| io::Error::other(cause()))
    }

    /// Takes the disk space for `bytes` now, so that no write to them finds the disk full.
    pub fn reserve(self: &Arc<Self>, bytes: u64) -> io::Result<Arc<Parcel>> {
        let extent = self.extents.take(bytes).ok_or(io::ErrorKind::FileTooLarge)?;
        let (mut length, end) = (self.length.lock(), extent.start() + bytes);
        if end > *length {
            match fallocate(&self.file, FallocateFlags::empty(), *length, end - *length) {
                // Such a file system tells of a full disk only at the write.
                Err(Errno::OPNOTSUPP) => self.file.set_len(end)?,
                outcome => outcome?,
            }
            *length = end;
        }
        Ok(Arc::new(Parcel::new(self.clone(), extent, bytes)))
    }
}
