//! Makes a kubelet register with the drill's taint, so that its Node is never without it.

use offramp_core::kubernetes::node_changes::EXCLUDE_LABEL;

use super::names::DRILL_KEY;

const NODE_CONFIG_TYPE: &str = "application/node.eks.aws";
/// With this label, EKS and Offramp would take the node for one of the managed node group's.
const NODE_GROUP_LABEL: &str = "eks.amazonaws.com/nodegroup";
const RENAMED_LABEL: &str = "offramp-drill-of";

/// Returns the user data with the drill's taint and labels, or `None` if its format gives no sure way to add them.
pub fn with_taint(user_data: &str) -> Option<String> {
    let renamed = ['=', '"', '\''].iter().fold(user_data.to_owned(), |text, end| {
        text.replace(&format!("{NODE_GROUP_LABEL}{end}"), &format!("{RENAMED_LABEL}{end}"))
    });
    for_nodeadm(&renamed).or_else(|| for_bottlerocket(&renamed))
}

/// Adds a last NodeConfig. nodeadm appends its flags to the others; labels add up, and the last list of taints wins.
fn for_nodeadm(text: &str) -> Option<String> {
    let part = |boundary: &str, config: &str| {
        format!("--{boundary}\nContent-Type: {NODE_CONFIG_TYPE}\n\n{config}\n")
    };
    let ours = format!(
        "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  kubelet:\n    flags:\n    \
         - \"--node-labels={DRILL_KEY}=true,{EXCLUDE_LABEL}=true\"\n    \
         - \"--register-with-taints={DRILL_KEY}=true:NoSchedule\"\n"
    );
    let lines = || text.lines().map(str::trim_end);
    let headers = Vec::from_iter(lines().take_while(|line| !line.is_empty())).join(" ");
    if let Some((_, rest)) = headers.split_once("boundary=") {
        let boundary =
            rest.strip_prefix('"').map_or(rest.split([';', ' ']).next(), |it| it.split('"').next())?;
        let (before, after) = text.split_at(text.rfind(&format!("\n--{boundary}--"))? + 1);
        // The new part has the document's own line ends, as a MIME reader goes by those of the first boundary.
        let line_end = if before.ends_with("\r\n") { "\r\n" } else { "\n" };
        let is_read_by_nodeadm = lines().any(|line| {
            line.split_once(':').is_some_and(|(name, value)| {
                name.eq_ignore_ascii_case("content-type") && value.trim().starts_with(NODE_CONFIG_TYPE)
            })
        });
        return is_read_by_nodeadm
            .then(|| format!("{before}{}{after}", part(boundary, &ours).replace('\n', line_end)));
    }
    let is_bare_config = !text.starts_with("#!") && lines().any(|line| line == "kind: NodeConfig");
    is_bare_config.then(|| {
        let [theirs, ours] = [text, &ours].map(|config| part("drill", config));
        format!("MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"drill\"\n\n{theirs}{ours}--drill--\n")
    })
}

fn for_bottlerocket(text: &str) -> Option<String> {
    let is_toml = |line: &str| bare(line).trim_start_matches('[').starts_with("settings");
    text.lines()
        .find(|line| !bare(line).is_empty())
        .filter(|first| is_toml(first) && !text.starts_with("#!"))?;
    let text = add_setting(text, "node-taints", DRILL_KEY, "[\"true:NoSchedule\"]")?;
    let text = add_setting(&text, "node-labels", DRILL_KEY, "\"true\"")?;
    if text.contains(EXCLUDE_LABEL) {
        Some(text)
    } else {
        add_setting(&text, "node-labels", EXCLUDE_LABEL, "\"true\"")
    }
}

/// Returns a line of TOML without its comment, quotes and spaces.
fn bare(line: &str) -> String {
    line.split('#').next().unwrap_or_default().replace(['"', '\'', ' ', '\t'], "")
}

/// Adds a key to a table of `settings.kubernetes`, in the form that the table has. An inline table cannot be added to.
fn add_setting(text: &str, table: &str, key: &str, value: &str) -> Option<String> {
    let (header, entry) = (format!("[settings.kubernetes.{table}]"), format!("\"{key}\" = {value}"));
    let mut lines = Vec::from_iter(text.lines().map(str::to_owned));
    match lines.iter().position(|line| bare(line).contains(table)) {
        None => lines.extend([header, entry]),
        Some(at) if bare(&lines[at]) == header => lines.insert(at + 1, entry),
        Some(at) => {
            let line = bare(&lines[at]);
            let (parents, _) =
                line.split_once(&format!("{table}.")).filter(|(it, _)| !it.contains(['=', '[']))?;
            lines.insert(at, format!("{parents}{table}.{entry}"));
        }
    }
    Some(lines.join("\n") + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  kubelet:\n    flags:\n    \
        - --node-labels=eks.amazonaws.com/nodegroup-image=ami-1,eks.amazonaws.com/nodegroup=apps\n    \
        - --register-with-taints=gpu=true:NoSchedule\n";

    fn document(kind: &str, content: &str) -> String {
        format!(
            "Content-Type: multipart/mixed;\n boundary=\"a b\"\nMIME-Version: 1.0\n\n--a b\nContent-Type: {kind}\n\n{content}\n--a b--\n"
        )
    }

    #[test]
    fn nodeadm_gets_a_last_part_whose_taint_wins() {
        let mime = document(NODE_CONFIG_TYPE, CONFIG);
        for (theirs, boundary, end) in [
            (mime.clone(), "a b", "\n"),
            (mime.replace('\n', "\r\n"), "a b", "\r\n"),
            (CONFIG.into(), "drill", "\n"),
        ] {
            let tainted = with_taint(&theirs).unwrap();
            let parts = Vec::from_iter(tainted.split(&format!("{end}--{boundary}")));
            assert_eq!((parts.len(), parts[3].trim()), (4, "--"), "{tainted}");
            assert!(parts[1].contains("nodegroup-image=ami-1,offramp-drill-of=apps"));
            let (header, config) = parts[2].split_once(&end.repeat(2)).unwrap();
            assert_eq!(header.trim(), "Content-Type: application/node.eks.aws");
            let config: serde_json::Value = serde_saphyr::from_str(config).unwrap();
            assert_eq!(
                config["spec"]["kubelet"]["flags"][1],
                "--register-with-taints=offramp-drill=true:NoSchedule"
            );
        }
    }

    #[test]
    fn bottlerocket_gets_its_keys_in_the_form_that_each_table_has() {
        let labels = |parents: &str| {
            format!("{parents}\"{EXCLUDE_LABEL}\" = \"true\"\n{parents}\"offramp-drill\" = \"true\"\n")
        };
        let taint = "\"offramp-drill\" = [\"true:NoSchedule\"]\n";
        assert_eq!(
            with_taint("[settings.kubernetes.\"node-taints\"] # ours\ngpu = ['a:NoSchedule']").unwrap(),
            format!(
                "[settings.kubernetes.\"node-taints\"] # ours\n{taint}gpu = ['a:NoSchedule']\n[settings.kubernetes.node-labels]\n{}",
                labels("")
            )
        );
        let dotted = "settings.kubernetes.node-labels.";
        assert_eq!(
            with_taint(&format!("{dotted}'eks.amazonaws.com/nodegroup' = 'apps'\n")).unwrap(),
            format!(
                "{}{dotted}'offramp-drill-of' = 'apps'\n[settings.kubernetes.node-taints]\n{taint}",
                labels(dotted)
            )
        );
    }

    #[test]
    fn user_data_in_which_the_taint_might_be_ignored_is_refused() {
        let script = format!(
            "#!/bin/bash\ncat > config.yaml <<EOF\n{CONFIG}EOF\nnodeadm init -c file://config.yaml\n"
        );
        for unsure in [
            "",
            "#!/bin/bash\n/etc/eks/bootstrap.sh demo\n",
            &script,
            &document("text/x-shellscript", &script),
            "[settings.kubernetes]\nnode-taints = { gpu = ['a:NoSchedule'] }\n",
            "<powershell>\n</powershell>\n",
        ] {
            assert_eq!(with_taint(unsure), None, "{unsure}");
        }
    }
}
