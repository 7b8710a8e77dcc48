//! File system calls that work on descriptors and never follow symbolic links.
