//! The top-level help, in which the commands stand under what they are for.

use clap::Command;

const SECTIONS: [(&str, &[&str]); 5] = [
    ("See what is happening", &["status", "explain", "history", "empty"]),
    ("Replace nodes", &["check", "retire", "roll"]),
    ("Stop and go on", &["pause", "resume", "cancel", "teardown"]),
    ("Install", &["manifest", "attach", "detach", "doctor", "drill", "migrate-nth"]),
    ("Other", &["replay", "exporter", "completions"]),
];

/// Has the help list the commands in sections, which clap does only for options.
pub fn with_sections(offramp: Command) -> Command {
    let (header, literal) = (*offramp.get_styles().get_header(), *offramp.get_styles().get_literal());
    let mut sections = String::new();
    for (title, names) in SECTIONS {
        let line = |command: &Command| {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            format!("  {literal}{:<13}{literal:#}{about}\n", command.get_name())
        };
        // A build without the feature `aws` has only some of them.
        let lines =
            String::from_iter(names.iter().filter_map(|name| offramp.find_subcommand(name)).map(line));
        if !lines.is_empty() {
            sections += &format!("{header}{title}:{header:#}\n{lines}\n");
        }
    }
    offramp.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{sections}{header}Options:{header:#}\n{{options}}{{after-help}}"
    ))
}
