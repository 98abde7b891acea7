//! Rewrites a Go webhook template for minijinja, if all that it does is fill in fields.

/// CloudFormation's limit for a parameter.
const LONGEST: usize = 4096;
const FIELDS: [(&str, &str); 6] = [
    ("NodeName", "node"),
    ("InstanceID", "instance"),
    ("AutoScalingGroupName", "group"),
    ("Kind", "cause"),
    ("Description", "message"),
    ("StartTime", "at"),
];

#[derive(Debug, PartialEq, Eq)]
pub struct Rewritten {
    pub template: String,
    /// NTH's fields that a notification does not have.
    pub left_empty: Vec<String>,
    /// Whether raw line breaks or tabs in its strings had to be escaped to make it JSON.
    pub was_escaped: bool,
}

/// Rewrites a Go template, or returns a sentence that says why it cannot.
pub fn rewrite(go: &str) -> Result<Rewritten, &'static str> {
    const HAS_LOGIC: &str = "It does more than fill in fields.";
    let (mut template, mut sample, mut left_empty) = (String::new(), String::new(), Vec::new());
    let mut rest = go.trim();
    while let Some((before, after)) = rest.split_once("{{") {
        let (action, after) = after.split_once("}}").ok_or("It opens an action that it does not close.")?;
        let (before, action) = action.strip_prefix("- ").map_or((before, action), |a| (before.trim_end(), a));
        let (after, action) = action.strip_suffix(" -").map_or((after, action), |a| (after.trim_start(), a));
        let field = action
            .trim()
            .strip_prefix('.')
            .filter(|name| name.chars().all(|c| c.is_ascii_alphanumeric()))
            .ok_or(HAS_LOGIC)?;
        template += before;
        sample += before;
        match FIELDS.iter().find(|(theirs, _)| *theirs == field) {
            Some((_, ours)) => {
                template += &format!("{{{{ {ours} }}}}");
                sample += "x";
            }
            None => left_empty.push(field.to_owned()),
        }
        rest = after;
    }
    template += rest;
    sample += rest;
    let opens_a_tag = ["{{", "{%", "{#"].iter().any(|tag| sample.contains(tag)) || template.contains("{{{");
    let is_json = |text: &str| serde_json::from_str::<serde_json::Value>(text).is_ok();
    let was_escaped = sample.starts_with('{') && !is_json(&sample);
    let template = if was_escaped { with_strings_escaped(&template) } else { template };
    if opens_a_tag {
        Err("Its text has braces that would open a tag.")
    } else if was_escaped && !is_json(&with_strings_escaped(&sample)) {
        Err("It is not valid JSON once its fields are filled in.")
    } else if !(1..=LONGEST).contains(&template.len()) {
        Err("It is empty, or longer than a stack parameter may be.")
    } else {
        Ok(Rewritten { template, left_empty, was_escaped })
    }
}

fn with_strings_escaped(json: &str) -> String {
    let (mut escaped, mut in_string, mut after_backslash) = (String::new(), false, false);
    for c in json.chars() {
        in_string ^= c == '"' && !after_backslash;
        after_backslash = c == '\\' && !after_backslash;
        match c {
            '\n' | '\t' if in_string => escaped.extend(c.escape_default()),
            _ => escaped.push(c),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_renamed_and_those_with_no_match_are_named() {
        assert_eq!(
            rewrite(r#"{"text": "{{.NodeName}} ({{ .EventID }}):  {{- .Description }}"}"#),
            Ok(Rewritten {
                was_escaped: false,
                template: r#"{"text": "{{ node }} ():{{ message }}"}"#.into(),
                left_empty: vec!["EventID".into()],
            })
        );
    }

    #[test]
    fn logic_and_what_would_not_render_are_left_to_a_person() {
        for go in
            ["{{ if .Pods }}x{{ end }}", "{{ .Kind | lower }}", "{{ .Kind", "{% x", r#"{"a": {{ .Pods }}}"#]
        {
            assert!(rewrite(go).is_err(), "{go}");
        }
        assert!(rewrite(r#"{"a": "{{ .Kind }}",}"#).unwrap_err().contains("not valid JSON"));
    }

    #[test]
    fn line_breaks_are_escaped_inside_json_strings_only() {
        let rewritten = rewrite("{\n\"text\": \"a \\\"b\n\t{{ .NodeName }}\"\n}").unwrap();
        assert_eq!(rewritten.template, "{\n\"text\": \"a \\\"b\\n\\t{{ node }}\"\n}");
    }
}
