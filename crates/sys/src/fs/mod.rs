//! File metadata, and the file system calls that the standard library lacks.
//!
//! [`crate::dir::Dir`] has the calls that address an entry of a directory.

mod file;
mod metadata;

pub use file::{create_unnamed_file, extended_attribute, seek_data};
pub use metadata::{FileMode, FileTime, FileType, Metadata, Owner};
