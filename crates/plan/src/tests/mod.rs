//! Tests of more than one module, and the samples that all tests share.

mod advice;
pub mod agreement;
mod damaged_files;
pub mod firewall_properties;
mod pasted_keys;
