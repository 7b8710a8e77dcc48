//! Job control: sessions, process groups, and the foreground process group of a terminal.
