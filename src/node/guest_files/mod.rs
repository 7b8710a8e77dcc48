//! A guest's files, which are hostile. Only a worker touches them, as the guest's own root and inside its tree.

pub mod ask;
pub mod compare;
mod fresh;
pub mod job;
pub mod limits;
pub mod pack;
mod packages;
mod patch;
pub mod transfer;
pub mod trust;
mod unpack;
pub mod view;
mod walk;
pub mod work;
pub mod worker;
