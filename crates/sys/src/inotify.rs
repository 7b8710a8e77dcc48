//! Watches a directory for changes to its files.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent};

/// A change in a watched directory.
#[derive(Debug, PartialEq, Eq)]
pub enum DirectoryEvent {
    /// The file with this name was written, renamed or removed.
    Changed(OsString),
    /// The kernel dropped events, so any file may have changed.
    Overflow,
    /// The directory was moved or removed.
    Gone,
}

fn classify(event: InotifyEvent) -> DirectoryEvent {
    if event
        .mask
        .intersects(AddWatchFlags::IN_IGNORED | AddWatchFlags::IN_MOVE_SELF)
    {
        return DirectoryEvent::Gone;
    }
    event
        .name
        .map_or(DirectoryEvent::Overflow, DirectoryEvent::Changed)
}

/// A non-blocking inotify instance for one directory.
pub struct DirectoryWatcher(Inotify);

impl AsFd for DirectoryWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl DirectoryWatcher {
    pub fn watch(directory: &Path) -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        let changes = AddWatchFlags::IN_MOVED_TO
            | AddWatchFlags::IN_MOVED_FROM
            | AddWatchFlags::IN_MODIFY
            | AddWatchFlags::IN_DELETE
            | AddWatchFlags::IN_MOVE_SELF;
        inotify.add_watch(directory, changes)?;
        Ok(Self(inotify))
    }

    /// Reads once. Fails with [`io::ErrorKind::WouldBlock`] if no event is pending.
    pub fn read_events(&self) -> io::Result<Vec<DirectoryEvent>> {
        Ok(self.0.read_events()?.into_iter().map(classify).collect())
    }
}
