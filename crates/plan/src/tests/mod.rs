//! Tests that span several modules, and the fixtures that all tests share.

mod advice;
pub mod agreement;
mod damaged_files;
pub mod firewall_properties;
mod fix_coverage;
mod pasted_keys;
