//! `kubectl cluster-info dump` writes each container's log between its lists of objects.

const START: &str = "\n==== START logs for container ";
const END: &str = "==== END logs for container ";
const LAST_LINE: &str = "Cluster info dumped to standard output";

/// Replaces the logs with blank lines, so that an error still names the right line.
pub fn without_logs(text: String) -> String {
    if !text.contains(START) {
        return text;
    }
    let (mut kept, mut rest) = (String::new(), text.trim_end().trim_end_matches(LAST_LINE));
    while let Some((objects, log)) = rest.split_once(START) {
        // A log need not end in a line break, and a dump that was cut off has no end to its last log.
        let container = log.lines().next().unwrap_or_default();
        let (log, after) = log.split_once(&format!("{END}{container}")).unwrap_or((log, ""));
        kept += objects;
        kept += &"\n".repeat(log.matches('\n').count() + 1);
        rest = after;
    }
    kept + rest
}
