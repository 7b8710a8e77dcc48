//! `run`: one command in a throwaway copy, as a job with a stored record.
//!
//! [`lifecycle::next_action`] decides each step, and `driver` carries it out. The `run` process does that
//! itself for as long as it lives. After that, the service or another command finishes the run.

pub mod changes;
mod collect;
pub mod detach;
mod dispose;
pub mod driver;
mod execute;
pub mod history;
mod job;
pub mod lifecycle;
pub mod options;
pub mod output;
mod prepare;
pub mod record;
pub mod report;
mod session;
pub mod store;
