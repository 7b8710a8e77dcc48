//! The interface between the result of a change and its report.

use serde::Serialize;

/// The result of a command that makes changes. Its serialized fields are added to the JSON report.
pub trait Summary: Serialize {
    /// Returns the sentence that describes the result.
    fn summary(&self) -> String;
}
