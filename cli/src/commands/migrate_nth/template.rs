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
}

pub fn rewrite(go: &str) -> Option<Rewritten> {
    let (mut template, mut sample, mut left_empty) = (String::new(), String::new(), Vec::new());
    let mut rest = go.trim();
    while let Some((before, after)) = rest.split_once("{{") {
        let (action, after) = after.split_once("}}")?;
        let (before, action) = action.strip_prefix("- ").map_or((before, action), |a| (before.trim_end(), a));
        let (after, action) = action.strip_suffix(" -").map_or((after, action), |a| (after.trim_start(), a));
        let field =
            action.trim().strip_prefix('.').filter(|name| name.chars().all(|c| c.is_ascii_alphanumeric()))?;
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
    let breaks_json = sample.starts_with('{') && serde_json::from_str::<serde_json::Value>(&sample).is_err();
    let fits = (1..=LONGEST).contains(&template.len());
    (fits && !opens_a_tag && !breaks_json).then_some(Rewritten { template, left_empty })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_renamed_and_those_with_no_match_are_named() {
        assert_eq!(
            rewrite(r#"{"text": "{{.NodeName}} ({{ .EventID }}):  {{- .Description }}"}"#),
            Some(Rewritten {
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
            assert_eq!(rewrite(go), None, "{go}");
        }
    }
}
