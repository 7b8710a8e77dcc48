//! Tests that span several modules.

mod advice;
pub(crate) mod agreement;
mod damaged_files;
pub(crate) mod firewall_properties;
mod fix_coverage;
mod pasted_keys;
