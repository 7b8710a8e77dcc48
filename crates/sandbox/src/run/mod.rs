//! The `run` command. Runs one command in a temporary copy of a container, as a job with a
//! persistent record.
//!
//! [`lifecycle::next_action`] decides each step, and `driver` executes it. The `run`
//! process drives the run while it is alive. If it dies, the service or another command finishes
//! the run.

mod base_check;
pub mod changes;
mod collect;
pub mod detach;
mod dispose;
pub mod driver;
mod execute;
pub mod git;
pub mod history;
mod job;
pub(crate) mod lifecycle;
mod notify;
pub mod options;
pub mod output;
pub mod overview;
mod prepare;
pub mod record;
pub mod report;
mod session;
pub mod store;
