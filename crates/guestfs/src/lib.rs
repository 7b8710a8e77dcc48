//! A guest's files, which are hostile. Only a worker touches them, as the guest's own root and inside its tree.

pub mod ask;
pub mod changes;
pub mod compare;
mod extract;
mod fresh;
mod git;
mod git_formats;
mod intake;
pub mod job;
pub mod limits;
mod links;
pub mod listing;
pub mod originals;
pub mod pack;
mod packages;
mod patch;
pub mod placeholders;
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
pub mod work;
pub mod worker;
