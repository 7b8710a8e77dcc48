//! The fix that a finding suggests: labelled commands, or advice where no command can help.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::text::shell_quote;

/// Builds a [`CommandLine`]. Each expression becomes exactly one argument.
#[macro_export]
macro_rules! command {
    ($($argument:expr),+ $(,)?) => {
        $crate::model::fix::CommandLine(vec![$($argument.to_string()),+])
    };
}

/// A program and its arguments. It is displayed with the quoting that a shell needs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CommandLine(pub Vec<String>);

impl CommandLine {
    /// Appends arguments.
    pub fn args<T: ToString>(mut self, arguments: impl IntoIterator<Item = T>) -> Self {
        self.0.extend(arguments.into_iter().map(|a| a.to_string()));
        self
    }

    /// Returns whether the command begins with these words, such as `["agentguard", "set"]`.
    pub fn starts_with(&self, words: &[&str]) -> bool {
        self.0.get(..words.len()).is_some_and(|head| head == words)
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let words: Vec<_> = self.0.iter().map(|word| shell_quote(word)).collect();
        f.write_str(&words.join(" "))
    }
}

/// One line of a fix, displayed as `label: command && command`. Either part may be empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FixStep {
    pub label: String,
    /// The commands to run, in order.
    pub commands: Vec<CommandLine>,
    /// Whether each command runs only if the previous one succeeded. If not, the commands are
    /// displayed with `;` between them.
    pub stops_on_failure: bool,
}

impl fmt::Display for FixStep {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.label)?;
        for (index, command) in self.commands.iter().enumerate() {
            let separator = match index {
                0 if self.label.is_empty() => "",
                0 => ": ",
                _ if self.stops_on_failure => " && ",
                _ => "; ",
            };
            write!(f, "{separator}{command}")?;
        }
        Ok(())
    }
}

/// The steps or alternatives that resolve a finding. In JSON, a fix is one string with a line for
/// each step.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fix {
    pub steps: Vec<FixStep>,
}

impl Fix {
    /// Returns a fix that the administrator carries out by hand.
    pub fn advice(label: impl Into<String>) -> Self {
        Self::run_all(label, [])
    }

    /// Returns a fix that consists of one labelled command.
    pub fn run(label: impl Into<String>, command: CommandLine) -> Self {
        Self::run_all(label, [command])
    }

    /// Returns a fix whose commands run in order, each only if the previous one succeeded.
    pub fn run_all(
        label: impl Into<String>,
        commands: impl IntoIterator<Item = CommandLine>,
    ) -> Self {
        let step = FixStep {
            label: label.into(),
            commands: commands.into_iter().collect(),
            stops_on_failure: true,
        };
        Self { steps: vec![step] }
    }

    /// Returns a fix whose commands all run, even if one of them fails.
    pub fn run_each(label: impl Into<String>, commands: Vec<CommandLine>) -> Self {
        let step = FixStep {
            label: label.into(),
            commands,
            stops_on_failure: false,
        };
        Self { steps: vec![step] }
    }

    /// Appends further steps or alternatives.
    pub fn and(mut self, next: impl Into<Fix>) -> Self {
        self.steps.extend(next.into().steps);
        self
    }

    /// Returns the commands of all steps.
    pub fn commands(&self) -> impl Iterator<Item = &CommandLine> {
        self.steps.iter().flat_map(|step| &step.commands)
    }
}

impl From<CommandLine> for Fix {
    fn from(command: CommandLine) -> Self {
        Self::run("", command)
    }
}

/// Plain text becomes advice, with one step for each line.
impl From<&str> for Fix {
    fn from(text: &str) -> Self {
        text.split('\n')
            .map(Self::advice)
            .fold(Self::default(), Self::and)
    }
}

impl From<&String> for Fix {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<String> for Fix {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl fmt::Display for Fix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let lines: Vec<_> = self.steps.iter().map(FixStep::to_string).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl Serialize for Fix {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A stored fix is only displayed again, so its text is not parsed back into commands.
impl<'de> Deserialize<'de> for Fix {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_are_quoted_and_steps_are_lines() {
        let fix = Fix::from(command!["pct", "set", 101, "--description", "a b; c"])
            .and(Fix::run_all(
                "or",
                [command!["true"], command!["echo", "it's"]],
            ))
            .and("or ask the administrator");
        let text = "pct set 101 --description 'a b; c'\n\
                    or: true && echo 'it'\\''s'\n\
                    or ask the administrator";
        assert_eq!(fix.to_string(), text);
        assert_eq!(fix.commands().count(), 3);

        let json = serde_json::to_value(&fix).unwrap();
        assert_eq!(json, text);
        assert_eq!(
            serde_json::from_value::<Fix>(json).unwrap().to_string(),
            text
        );
    }
}
