use agentguard::model::plan::{Egress, NetworkPlan};
use agentguard::render::labels::{notes, tags};

use crate::vmid;

fn with_doors(count: u16) -> NetworkPlan {
    let doors = (1..=count).map(|port| format!("10.0.0.1:{port}").parse().unwrap()).collect();
    NetworkPlan { doors, egress: Egress::Internet, ..NetworkPlan::cut_off(vmid()) }
}

#[test]
fn the_tag_comes_and_goes_among_the_admins() {
    assert_eq!(tags("", true).unwrap(), "agentguard");
    assert_eq!(tags("work;agentguard-test", true).unwrap(), "work;agentguard-test;agentguard");
    assert_eq!(tags("a;agentguard;b", false).unwrap(), "a;b");
    assert_eq!(tags("a;agentguard", true), None);
    assert_eq!(tags("a", false), None);
}

#[test]
fn the_block_is_replaced_where_it_stands_and_leaves_no_trace() {
    let guarded = notes("above\n", Some(&with_doors(1))).unwrap();
    assert_eq!(notes(&format!("{guarded}\n"), Some(&with_doors(1))), None);
    let changed = notes(&format!("{guarded}\n\nbelow\n"), Some(&with_doors(2))).unwrap();
    assert!(changed.starts_with("above\n\n<!--") && changed.ends_with("-->\n\nbelow"), "{changed}");
    assert_eq!(changed.matches("10.0.0.1:").count(), 2);
    assert_eq!(notes(&changed, None).unwrap(), "above\n\nbelow");
    assert_eq!(notes("above\n", None), None);
}

#[test]
fn text_after_a_stray_marker_is_the_admins() {
    let own = "<!-- agentguard -->\nmine";
    assert_eq!(notes(&notes(own, Some(&with_doors(1))).unwrap(), None).unwrap(), own);
}

#[test]
fn many_doors_leave_room_for_the_admins_text() {
    let block = notes("", Some(&with_doors(512))).unwrap();
    assert!(block.len() < 1024 && block.contains("and 500 more"), "{block}");
}

#[test]
fn a_quarantine_shows_the_way_out_and_no_doors() {
    let block = notes("", Some(&NetworkPlan { quarantined: true, ..with_doors(1) })).unwrap();
    assert!(block.contains("agentguard release 101") && !block.contains("10.0.0.1"), "{block}");
}
