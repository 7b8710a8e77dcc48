//! Tests that span several modules.

mod advice;
pub mod agreement;
mod damaged_files;
pub mod firewall_properties;
mod fix_coverage;
mod pasted_keys;
