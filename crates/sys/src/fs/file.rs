//! Operations on regular files.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{Mode, OFlags, SeekFrom, fgetxattr, open, seek};
use rustix::io::Errno;

const MAX_ATTRIBUTE_SIZE: usize = 4096;

/// Creates a file without a name on the file system of `directory`. The kernel deletes it when it
/// is closed, however the process exits.
pub fn create_unnamed_file(directory: &Path) -> io::Result<File> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    Ok(open(directory, flags, Mode::RUSR)?.into())
}

/// Reads an extended attribute of up to 4 KiB. Returns `None` if the file does not have it, or if
/// the file system does not support it.
pub fn extended_attribute(file: &File, name: &str) -> io::Result<Option<Vec<u8>>> {
    let mut value = [0; MAX_ATTRIBUTE_SIZE];
    match fgetxattr(file, name, &mut value[..]) {
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        length => Ok(Some(value[..length?].into())),
    }
}

/// Seeks to the first byte at or after `offset` that is not in a hole, and returns its offset.
/// Returns `None` if the file has no more data.
pub fn seek_data(file: &File, offset: u64) -> io::Result<Option<u64>> {
    match seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found?)),
    }
}
