//! Checks how storage replication affects a rollback.

use agentguard_plan::command;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::{CommandLine, Fix};
use agentguard_pve::id::Vmid;
use agentguard_pve::replication::ReplicationJob;

fn run_once(job: &ReplicationJob) -> Vec<CommandLine> {
    let id = &job.id;
    if job.is_disabled {
        vec![
            command!["pvesr", "enable", id],
            command!["pvesr", "run", "--id", id],
            command!["pvesr", "disable", id],
        ]
    } else {
        vec![command!["pvesr", "run", "--id", id]]
    }
}

fn run_all<'a>(jobs: impl IntoIterator<Item = &'a ReplicationJob>) -> Fix {
    Fix::run_all("", jobs.into_iter().flat_map(run_once))
}

/// Refuses if a replication job would prevent deleting snapshots. Proxmox deletes none while a job
/// lacks its own snapshot on any volume. `volumes` lists the snapshots of each volume.
pub fn blocks_deleting(jobs: &[ReplicationJob], volumes: &[Vec<String>]) -> Option<Finding> {
    let lacks_own = |job: &&ReplicationJob| {
        volumes
            .iter()
            .any(|names| !names.iter().any(|name| job.owns(name)))
    };
    let behind: Vec<_> = jobs.iter().filter(lacks_own).collect();
    let message = format!(
        "ZFS needs newer snapshots deleted, which Proxmox refuses until the replication job {} has run",
        behind.first()?.id
    );
    let because = "the job is new, or an earlier rollback has removed its snapshot";
    Some(
        Finding::refuse(Id::Replication, message)
            .because(because)
            .fix(run_all(behind)),
    )
}

/// Builds the refusal for a container that is being replicated or migrated.
pub fn in_progress(vmid: Vmid) -> Finding {
    Finding::refuse(
        Id::Replication,
        "the container is being replicated or migrated",
    )
    .fix(Fix::run(
        "try again when that has finished; to see its progress",
        command!["pvesr", "status", "--guest", vmid],
    ))
}

/// Returns a note if replication must run again after a rollback, which removes the jobs' newer
/// snapshots.
pub fn must_run(jobs: &[ReplicationJob], volumes: &[Vec<String>]) -> Option<Finding> {
    let message =
        "none of the container's snapshots can be deleted until it has been replicated again";
    Some(Finding {
        fix: blocks_deleting(jobs, volumes)?.fix,
        ..Finding::note(Id::Replication, message)
    })
}

#[cfg(test)]
mod tests {
    use agentguard_plan::testing::samples::vmid;
    use agentguard_pve::replication::jobs;

    use super::*;

    #[test]
    fn every_job_needs_a_snapshot_on_every_volume() {
        let config =
            "local: 101-1\n\ttarget b\n\nlocal: 101-10\n\tdisable\n\nlocal: 1011-0\n\ttarget b\n";
        let fix = |volumes: &[&str]| {
            let volumes: Vec<_> = volumes
                .iter()
                .map(|names| names.split(' ').map(String::from).collect())
                .collect();
            blocks_deleting(&jobs(vmid(), config), &volumes)?
                .fix
                .map(|fix| fix.to_string())
        };
        let both = "base __replicate_101-1_7__ __replicate_101-10_7__";
        assert_eq!(fix(&[both]), None);
        assert_eq!(fix(&[]), None);
        assert_eq!(
            fix(&[both, "__replicate_101-10_7__"]).unwrap(),
            "pvesr run --id 101-1"
        );
        assert!(
            fix(&["__replicate_101-1_7__"])
                .unwrap()
                .starts_with("pvesr enable 101-10 && ")
        );
    }
}
