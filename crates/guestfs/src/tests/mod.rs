//! In-process tests of copying trees in and out of a guest, using temporary directories and the
//! real git.

mod attributes;
mod extract;
mod fixture;
mod git;
mod hostile_streams;
mod limits;
mod patch;
mod round_trip;
mod strategies;
