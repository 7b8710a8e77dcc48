//! The `run` command. Runs one command in a temporary copy of a container, as a job with a
//! persistent record.
//!
//! [`crate::judge::runs::next_action`] decides each step, and `driver` executes it. The `run`
//! process drives the run while it is alive. If it dies, the service or another command finishes
//! the run.

mod collect;
pub mod detach;
mod dispose;
pub mod driver;
mod execute;
pub mod history;
mod job;
pub mod options;
mod prepare;
pub mod report;
mod session;
