//! Made-up API keys.

/// Made-up keys in the providers' formats. They are assembled here so that secret scanners do not
/// report them.
pub fn made_up_keys() -> Vec<String> {
    let body = "Zq7xWv3Kp9Tn5Rb2Ym8Lc4Hd6Jf1Gs0AeUo";
    let hex = "3f786850e387550fdab836ed7e6dc881de23001b";
    let prefixes = [
        "sk-ant-api03-",
        "sk-proj-",
        "sk-",
        "AIza",
        "ghp_",
        "github_pat_11",
        "glpat-",
        "",
        "acme_",
    ];
    let mut keys: Vec<_> = prefixes
        .iter()
        .map(|prefix| format!("{prefix}{body}"))
        .collect();
    keys.extend([
        format!("sk-ant-api03-{}", "madeup".repeat(5)),
        format!("sk-ant-api03-{body}-{body}_{body}"),
        format!("AKIA{}", body[..16].to_uppercase()),
        format!("{}/{}+{}", &body[..13], &body[13..22], &body[22..]),
        format!("eyJ{body}.eyJ{body}.{body}"),
        format!("dop_v1_{hex}"),
        hex.into(),
        body.to_lowercase(),
        "3f786850-e387-550f-dab8-36ed7e6dc881".into(),
        "https://kim:hunter2hunter2@git.example.org/".into(),
    ]);
    keys
}
