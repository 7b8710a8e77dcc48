//! Mail to root, which Proxmox forwards to its notification targets.
//!
//! Any process can queue a line under a topic, and the service sends the mail. A hook cannot send
//! mail itself, because any process that the mail program leaves behind would stay in the
//! container's cgroup and prevent the next start.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::finding::Severity;
use agentguard_plan::model::text::{join, sanitize, sanitize_for_log};
use agentguard_pve::id::Vmid;
use agentguard_sys::files::{self};
use agentguard_sys::{host, run};

use super::{journal, syslog};
use crate::state::{Location, Lock, LockGuard};

/// The minimum interval between mails on one topic. Lines queued in the meantime are sent together.
const MIN_INTERVAL: Duration = Duration::from_secs(15 * 60);
/// The size at which a topic's file stops accepting lines.
const MAX_QUEUED: u64 = 16 << 10;

fn lock() -> Result<LockGuard> {
    Lock::Mail
        .take(Duration::from_secs(30))?
        .context("another agentguard process is still changing the mail queue")
}

/// Queues a line for mailing, and ignores errors. `topic` is used as a file name, so it must be
/// trusted.
pub fn enqueue(topic: &str, text: &str) {
    let write = || {
        // If the lock stays busy, appending without it is better than dropping the line.
        let _lock = Lock::Mail.take(Duration::from_secs(1))?;
        let mut file = File::options()
            .append(true)
            .create(true)
            .open(format!("{}/{topic}.txt", Location::MailDir))?;
        if file.metadata()?.len() < MAX_QUEUED {
            let time = time::OffsetDateTime::now_utc();
            writeln!(
                file,
                "{} {:02}:{:02}:{:02} UTC  {}",
                time.date(),
                time.hour(),
                time.minute(),
                time.second(),
                sanitize_for_log(text)
            )?;
        }
        anyhow::Ok(())
    };
    let _ = write();
}

/// Reports an event in the containers' logs, in syslog and by mail. This is for events that do not
/// appear in a Proxmox task log.
pub fn alert(topic: &str, vmids: &[Vmid], kind: EventKind, text: &str) {
    if !vmids.is_empty() {
        let line = format!("CT {}: {text}", join(vmids));
        syslog::write(Severity::Warn, [line.clone()]);
        enqueue(topic, &line);
        vmids
            .iter()
            .for_each(|&vmid| journal::record(vmid, kind, text));
    }
}

fn is_due(queue_file: &Path) -> bool {
    let sent = fs::metadata(queue_file.with_extension("sent")).and_then(|stamp| stamp.modified());
    queue_file
        .extension()
        .is_some_and(|extension| extension == "txt")
        && !sent.is_ok_and(|sent| sent.elapsed().is_ok_and(|age| age < MIN_INTERVAL))
}

/// Sends all due topics in one mail. After a failure, a topic is retried when it is next due.
pub fn deliver() -> Result<()> {
    let files = fs::read_dir(Location::MailDir.path())
        .into_iter()
        .flatten()
        .flatten()
        .map(|file| file.path());
    let paths: Vec<_> = files.filter(|path| is_due(path)).collect();
    if paths.is_empty() {
        return Ok(());
    }
    let reading = lock()?;
    let mut due = Vec::new();
    for path in paths {
        File::create(path.with_extension("sent"))?;
        due.push((files::read_text(&path)?, path));
    }
    drop(reading);
    let node = sanitize(&host::name()?);
    let topics = due
        .iter()
        .filter_map(|(_, path)| path.file_stem()?.to_str())
        .take(5);
    // Each line starts with a timestamp, so none can be mistaken for a header or the end of the
    // mail.
    let mail = format!(
        "To: root\nSubject: agentguard on {node}: {}\nAuto-Submitted: auto-generated\n\
         MIME-Version: 1.0\nContent-Type: text/plain; charset=UTF-8\n\n{}\n\
         See `agentguard log VMID` for details. Further mail on this topic is delayed for {} minutes.\n",
        join(topics),
        due.iter().map(|(text, _)| &**text).collect::<String>(),
        MIN_INTERVAL.as_secs() / 60,
    );
    run::check_output(
        run::system("sendmail").args(["-i", "root"]),
        &mail,
        Duration::from_secs(20),
    )?;
    let _lock = lock()?;
    for (sent, path) in due {
        match files::read_text(&path)?
            .strip_prefix(&sent)
            .unwrap_or_default()
        {
            "" => files::remove(path)?,
            later => fs::write(path, later)?,
        }
    }
    Ok(())
}
