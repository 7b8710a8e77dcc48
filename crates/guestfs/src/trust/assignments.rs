//! Finds the values that a guest's configuration files assign to a variable.

/// Returns the values assigned to `name`, in order and without quotes. This covers the literal
/// assignments in shell scripts, `/etc/environment` and systemd's `DefaultEnvironment`.
pub fn values_of<'a>(name: &str, text: &'a str) -> Vec<&'a str> {
    let assignment = format!("{name}=");
    let mut values = Vec::new();
    for line in text
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'))
    {
        let Some((before, rest)) = line.split_once(&assignment) else {
            continue;
        };
        if before.ends_with(|c: char| c.is_ascii_alphanumeric() || c == '_') {
            continue;
        }
        let quotes = ['"', '\''];
        let value = match rest.strip_prefix(quotes) {
            Some(quoted) => quoted.split(quotes).next(),
            None if before.ends_with(quotes) => rest.split(quotes).next(),
            None => rest.split([' ', '\t', ';']).next(),
        };
        values.extend(value);
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_syntax_gives_the_same_value() {
        for line in [
            "CA=/a.pem",
            "CA=/a.pem\r\n",
            "  export CA=\"/a.pem\" # lab",
            "CA='/a.pem'; export CA",
            "CA=/a.pem; export CA",
            "DefaultEnvironment=CA=/a.pem B=1",
            "DefaultEnvironment=B=1 \"CA=/a.pem\"",
            "# CA=/b.pem\nMY_CA=/b.pem\nCA=/a.pem",
        ] {
            assert_eq!(values_of("CA", line), ["/a.pem"], "{line}");
        }
        assert_eq!(values_of("CA", "CA=\"/a b\"\nCA="), ["/a b", ""]);
    }
}
