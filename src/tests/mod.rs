//! Tests of more than one module, and the samples that all tests share.

pub mod agreement;
mod damaged_files;
pub mod samples;
