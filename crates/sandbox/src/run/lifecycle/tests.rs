//! Drives the lifecycle against a simulated copy, with an interruption before and inside every
//! step.

use super::*;
use crate::run::record::{Deadline, RunOutput};

fn record(keep: bool, outputs: usize) -> RunRecord {
    let stored: RunRecord =
        serde_json::from_str(include_str!("../../../../../tests/fixtures/0.3.0/run.json")).unwrap();
    let output = RunOutput {
        delivery: Delivery::Pending,
        ..stored.outputs[0].clone()
    };
    RunRecord {
        phase: Phase::Preparing,
        keep,
        outputs: vec![output; outputs],
        kept: None,
        ..stored
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    /// The owner dies before the step.
    Kill,
    /// The owner dies after the step's effect, and before it has stored the result.
    KillInside,
    Reboot,
    Quarantine,
    Destroyed,
    Thaw,
    FullDisk,
}

#[derive(Debug)]
struct World {
    record: RunRecord,
    copy: Option<CopyState>,
    role: CallerRole,
    has_work: bool,
    is_disk_full: bool,
    /// The outputs that are complete on the node.
    delivered: Vec<usize>,
}

impl World {
    fn power(&mut self, power: PowerState) {
        self.copy.as_mut().unwrap().power = power;
    }

    fn perform(&mut self, action: RunAction) {
        match action {
            RunAction::Nothing => {}
            RunAction::Prepare => {
                self.copy = Some(CopyState {
                    power: PowerState::Running,
                    hold: None,
                });
                self.record.phase = Phase::Running;
            }
            RunAction::Execute => {
                self.has_work = true;
                self.record.phase = Phase::Inspecting;
            }
            RunAction::Freeze => self.power(PowerState::Frozen),
            RunAction::Inspect => self.record.phase = Phase::Delivering,
            RunAction::Deliver(index) if self.is_disk_full => {
                self.record.outputs[index].delivery = Delivery::Failed
            }
            RunAction::Deliver(index) => {
                assert_ne!(
                    self.copy.unwrap().power,
                    PowerState::Running,
                    "processes run during the copy"
                );
                assert_eq!(
                    self.copy.unwrap().hold,
                    None,
                    "files leave a quarantined copy"
                );
                self.delivered.push(index);
                self.record.outputs[index].delivery = Delivery::Delivered;
            }
            RunAction::Stop => self.power(PowerState::Stopped),
            RunAction::HandOver(reason) => {
                let restarts = self.role == CallerRole::Owner
                    && self.record.keep
                    && reason != KeepReason::Quarantined;
                self.record.kept = Some(reason);
                self.record.phase = if restarts {
                    Phase::Restarting
                } else {
                    Phase::Kept
                };
            }
            RunAction::Start => {
                self.power(PowerState::Running);
                self.record.phase = Phase::Kept;
            }
            RunAction::Destroy => {
                let is_delivered =
                    self.delivered.len() == self.record.outputs.len() && !self.record.keep;
                assert!(
                    !self.has_work || is_delivered,
                    "work is destroyed: {self:?}"
                );
                assert_eq!(self.copy.unwrap().hold, None);
                self.copy = None;
                self.record.phase = Phase::Removing;
            }
            RunAction::Close => {
                assert_eq!(self.copy, None);
                self.record.phase = Phase::Finished;
            }
        }
    }

    fn next(&self) -> RunAction {
        next_action(&self.record, self.copy, self.role, 0)
    }

    fn interrupt(&mut self, event: Event) {
        let change =
            |copy: &mut Option<CopyState>, how: fn(&mut CopyState)| copy.iter_mut().for_each(how);
        match event {
            Event::Kill => {}
            Event::KillInside => {
                let stored = self.record.clone();
                self.perform(self.next());
                self.record = stored;
            }
            Event::Reboot => change(&mut self.copy, |copy| copy.power = PowerState::Stopped),
            Event::Quarantine => change(&mut self.copy, |copy| {
                *copy = CopyState {
                    power: PowerState::Frozen,
                    hold: Some(KeepReason::Quarantined),
                };
            }),
            Event::Destroyed => self.copy = None,
            Event::Thaw => change(&mut self.copy, |copy| {
                if copy.power == PowerState::Frozen {
                    copy.power = PowerState::Running;
                }
            }),
            Event::FullDisk => self.is_disk_full = true,
        }
        if matches!(event, Event::Kill | Event::KillInside | Event::Reboot) {
            self.role = CallerRole::Successor;
        }
    }
}

/// Returns the final state, and the actions that led to it.
fn simulate(record: RunRecord, events: &[(usize, Event)]) -> (World, Vec<RunAction>) {
    let mut world = World {
        record,
        copy: None,
        role: CallerRole::Owner,
        has_work: false,
        is_disk_full: false,
        delivered: Vec::new(),
    };
    let mut actions = Vec::new();
    for step in 0..30 {
        if world.record.is_active() {
            assert_eq!(
                next_action(&world.record, world.copy, CallerRole::Observer, 0),
                RunAction::Nothing
            );
            events
                .iter()
                .filter(|(at, _)| *at == step)
                .for_each(|(_, event)| world.interrupt(*event));
        }
        match world.next() {
            RunAction::Nothing => return (world, actions),
            action => {
                world.perform(action);
                actions.push(action);
            }
        }
    }
    panic!("the run does not end: {world:?}");
}

#[test]
fn an_undisturbed_run_takes_these_steps() {
    use RunAction::*;
    let common = [Prepare, Execute, Freeze, Inspect, Deliver(0), Deliver(1)];
    assert_eq!(
        simulate(record(false, 2), &[]).1,
        [&common[..], &[Destroy, Close]].concat()
    );
    let keeping = [Stop, HandOver(KeepReason::Requested), Start];
    assert_eq!(
        simulate(record(true, 2), &[]).1,
        [&common[..], &keeping].concat()
    );
}

#[test]
fn no_two_interruptions_lose_work_or_leave_a_copy_running() {
    use Event::*;
    let kinds = [
        Kill, KillInside, Reboot, Quarantine, Destroyed, Thaw, FullDisk,
    ];
    let events: Vec<_> = (0..11)
        .flat_map(|step| kinds.map(|event| (step, event)))
        .collect();
    for (keep, outputs) in [(false, 0), (false, 2), (true, 0), (true, 2)] {
        for pair in events
            .iter()
            .flat_map(|first| events.iter().map(|second| [*first, *second]))
        {
            let (world, _) = simulate(record(keep, outputs), &pair);
            assert_eq!(
                world.record.phase,
                if world.copy.is_some() {
                    Phase::Kept
                } else {
                    Phase::Finished
                }
            );
            let Some(copy) = world.copy else { continue };
            assert!(
                keep || copy.hold.is_some() || outputs > 0,
                "a useless copy is kept: {pair:?}"
            );
            if copy.hold.is_none() {
                let expected = if keep && world.role == CallerRole::Owner {
                    PowerState::Running
                } else {
                    PowerState::Stopped
                };
                assert_eq!(copy.power, expected, "{pair:?} {world:?}");
            }
        }
    }
}

#[test]
fn the_copy_of_a_suspended_run_is_only_frozen_and_only_after_its_deadline() {
    let deadline = Some(Deadline {
        time: 0,
        uptime: 100,
    });
    let record = RunRecord {
        phase: Phase::Running,
        deadline,
        ..record(false, 1)
    };
    let action = |power, uptime| {
        next_action(
            &record,
            Some(CopyState { power, hold: None }),
            CallerRole::Observer,
            uptime,
        )
    };
    assert_eq!(action(PowerState::Running, 110), RunAction::Nothing);
    assert_eq!(action(PowerState::Running, 200), RunAction::Freeze);
    assert_eq!(action(PowerState::Frozen, 200), RunAction::Nothing);
}

#[test]
fn a_copy_that_must_not_run_is_frozen_before_anything_else() {
    let running = Some(CopyState {
        power: PowerState::Running,
        hold: None,
    });
    for phase in [Phase::Running, Phase::Delivering, Phase::Removing] {
        assert_eq!(
            next_action(
                &RunRecord {
                    phase,
                    ..record(false, 0)
                },
                running,
                CallerRole::Successor,
                0
            ),
            RunAction::Freeze
        );
    }
    let kept = RunRecord {
        phase: Phase::Kept,
        stays_frozen: true,
        ..record(false, 1)
    };
    assert_eq!(
        next_action(&kept, running, CallerRole::Successor, 0),
        RunAction::Freeze
    );
}

#[test]
fn only_a_run_that_could_keep_its_copy_is_refused_at_the_limit() {
    let kept = vec![
        RunRecord {
            phase: Phase::Kept,
            ..record(false, 1)
        };
        MAX_KEPT
    ];
    assert!(
        kept_at_limit(&kept, true, false).is_some() && kept_at_limit(&kept, false, true).is_some()
    );
    assert!(
        kept_at_limit(&kept, false, false).is_none()
            && kept_at_limit(&kept[1..], true, true).is_none()
    );
    assert!(kept_at_limit(&vec![record(true, 0); MAX_KEPT], true, false).is_some());
}

#[test]
fn the_history_is_bounded_and_never_loses_a_run_that_has_a_copy() {
    let run = |number, phase, ended, size| {
        (
            RunRecord {
                number,
                phase,
                ended: Some(ended),
                ..record(false, 0)
            },
            size,
        )
    };
    let many: Vec<_> = (1..=102)
        .map(|number| run(number, Phase::Finished, 0, 1))
        .collect();
    assert_eq!(expired(&many, 0), [2, 1]);
    let large = [1, 2, 3].map(|number| run(number, Phase::Finished, 0, MAX_HISTORY_BYTES / 2));
    assert_eq!(expired(&large, 0), [1]);
    let old = [
        run(1, Phase::Kept, 0, 1),
        run(2, Phase::Running, 0, 1),
        run(3, Phase::Finished, 0, 1),
    ];
    assert_eq!(expired(&old, MAX_AGE + 1), [3]);
}
