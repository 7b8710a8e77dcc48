//! A limit on the number of jobs that run at the same time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::Receiver;

use anyhow::{Context, Result};

use crate::run;

/// A bounded pool of jobs, each of which runs on its own thread. There is no queue: a job that
/// exceeds the limit is refused at once, so that the caller never waits for jobs that hang.
pub struct JobPool {
    limit: usize,
    running: Arc<AtomicUsize>,
}

/// The slot of one job in a [`JobPool`]. Dropping it frees the slot, even during a panic.
#[must_use]
pub(crate) struct JobSlot(Arc<AtomicUsize>);

impl Drop for JobSlot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Release);
    }
}

impl JobPool {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            running: Arc::default(),
        }
    }

    /// Takes a slot for a job whose thread the caller starts. Returns `None` if the pool is full.
    pub(crate) fn reserve(&self) -> Option<JobSlot> {
        let take = |running| (running < self.limit).then(|| running + 1);
        self.running
            .fetch_update(Ordering::AcqRel, Ordering::Acquire, take)
            .ok()?;
        Some(JobSlot(self.running.clone()))
    }

    /// Runs `work` on a detached thread, and returns a receiver for its result. The slot is free by
    /// the time the result arrives. Fails if the pool is full or no thread can be started.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Receiver<T>> {
        let slot = self.reserve().context("too many jobs are running")?;
        run::background(move || {
            let _slot = slot;
            work()
        })
    }

    /// Returns whether no job is running.
    pub fn is_idle(&self) -> bool {
        self.running.load(Ordering::Acquire) == 0
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Sender};

    use super::*;

    /// A job that runs until the test finishes it.
    struct BlockedJob {
        release: Sender<()>,
        result: Receiver<()>,
    }

    impl BlockedJob {
        fn start(pool: &JobPool) -> Self {
            let (release, released) = mpsc::channel();
            let result = pool.spawn(move || released.recv().unwrap()).unwrap();
            Self { release, result }
        }

        fn finish(self) {
            self.release.send(()).unwrap();
            self.result.recv().unwrap();
        }
    }

    #[test]
    fn a_full_pool_refuses_jobs_until_one_finishes() {
        let pool = JobPool::new(2);
        let first = BlockedJob::start(&pool);
        let second = BlockedJob::start(&pool);
        assert!(pool.spawn(|| ()).is_err());
        first.finish();
        assert_eq!(pool.spawn(|| 7).unwrap().recv(), Ok(7));
        second.finish();
    }

    #[test]
    fn a_job_that_panics_frees_its_slot() {
        let pool = JobPool::new(1);
        let result = pool.spawn::<()>(|| panic!("the job failed")).unwrap();
        assert!(result.recv().is_err());
        assert!(pool.is_idle());
        assert_eq!(pool.spawn(|| 7).unwrap().recv(), Ok(7));
    }

    #[test]
    fn the_pool_is_idle_only_while_no_job_runs() {
        let pool = JobPool::new(2);
        assert!(pool.is_idle());
        let first = BlockedJob::start(&pool);
        let second = BlockedJob::start(&pool);
        assert!(pool.reserve().is_none());
        first.finish();
        assert!(!pool.is_idle());
        second.finish();
        assert!(pool.is_idle());
    }
}
