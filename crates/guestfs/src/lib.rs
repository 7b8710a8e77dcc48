//! Access to a guest's files, which are untrusted.
//!
//! # The worker model
//!
//! The calling process runs as the node's root, so it never reads or writes a guest's files
//! itself. For each job it starts a worker, which is the same binary, run as
//! `agentguard internal files`. The worker confines itself to the guest's tree and becomes the
//! guest's mapped root user before it starts the job. A hostile symlink can therefore reach only
//! what the guest could reach anyway.
//!
//! The job is passed as a JSON argument, bulk data flows through a socket, and the result comes
//! back as JSON on standard error. Both ends are the same binary, so this protocol is not a stable
//! interface. A tree that is copied to the node is written by the calling process, which treats
//! the worker's stream as untrusted input.
//!
//! # Where to start
//!
//! Open a [`view::View`] of a container or a snapshot to get its [`Tree`]. Pass that to
//! [`transfer`] to copy files, or to [`client`] for any other job.
//!
//! | Group | Modules |
//! |---|---|
//! | Running a worker | [`view`], [`client`], [`job`], `worker`, `worker_error`, [`worker_main`] |
//! | Copying | [`transfer`], [`pack`], `unpack`, `extract`, [`limits`], [`spool`] |
//! | Making a copy safe for the node | `sanitize`, `links`, `git`, `git_formats`, [`originals`], `saved` |
//! | Finding changes | [`changes`], [`compare`], `walk`, `patch`, `packages`, [`listing`], `traces` |
//! | Informing the agent | [`briefing`] |
//! | Configuring a guest | `identity`, [`trust`], [`placeholders`] |
//! | Logging in | [`ssh_server`] |

pub mod briefing;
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
mod logins;
pub mod originals;
pub mod pack;
mod packages;
mod patch;
pub mod placeholders;
mod sanitize;
mod saved;
pub mod spool;
pub mod ssh_server;
#[cfg(test)]
mod tests;
mod traces;
pub mod transfer;
pub mod trust;
mod unpack;
pub mod view;
mod walk;
mod worker;
mod worker_error;
pub mod worker_main;

pub use worker::Tree;
