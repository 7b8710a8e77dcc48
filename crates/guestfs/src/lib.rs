//! Access to a guest's files, which are untrusted. Only a worker process touches them, running as
//! the guest's root user and confined to the guest's tree.

pub mod changes;
pub mod client;
pub mod compare;
mod extract;
mod git;
mod git_formats;
mod identity;
pub mod job;
pub mod limits;
mod links;
pub mod listing;
pub mod originals;
pub mod pack;
mod packages;
mod patch;
pub mod placeholders;
mod sanitize;
mod saved;
pub mod spool;
#[cfg(test)]
mod tests;
mod traces;
pub mod transfer;
pub mod trust;
mod unpack;
pub mod view;
mod walk;
pub mod worker;
mod worker_error;
pub mod worker_main;
