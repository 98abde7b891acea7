//! Text as editors and shells save it. Windows PowerShell redirects into UTF-16.

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

/// Returns the text with plain line ends, and whether some bytes were not text.
pub fn decode(bytes: &[u8]) -> (String, bool) {
    // docs/reference/cli.md promises UTF-16 without a byte order mark. JSON and YAML start with ASCII, so a zero byte shows it.
    let unless_marked = match bytes {
        [1..=0x7f, 0, ..] => UTF_16LE,
        [0, 1..=0x7f, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let (text, _, is_malformed) = unless_marked.decode(bytes);
    let text =
        if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() };
    (text, is_malformed)
}
