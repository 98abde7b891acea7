//! Text as editors and shells save it. Windows PowerShell redirects into UTF-16.

/// The text with plain line ends and no byte order mark, and whether that is all of it. If not, the text
/// ends where the first bad byte is.
pub fn decode(bytes: Vec<u8>) -> (String, bool) {
    // JSON and YAML start with ASCII, so a zero byte gives UTF-16 away even without a mark.
    let (mut text, mut complete) = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(&bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(&bytes, u16::from_be_bytes),
        _ => utf8(bytes),
    };
    if let Some(zero) = text.find('\0') {
        text.truncate(zero);
        complete = false;
    }
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    // Files joined with `cat` have a mark at the start of each.
    if text.contains('\u{feff}') {
        text = text.split_inclusive('\n').map(|line| line.trim_start_matches('\u{feff}')).collect();
    }
    (text, complete)
}

fn utf8(bytes: Vec<u8>) -> (String, bool) {
    match String::from_utf8(bytes) {
        Ok(text) => (text, true),
        Err(error) => (error.as_bytes().utf8_chunks().take(1).map(|chunk| chunk.valid()).collect(), false),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> (String, bool) {
    let (pairs, odd_byte) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for decoded in char::decode_utf16(pairs.iter().copied().map(unit)) {
        let Ok(c) = decoded else { return (text, false) };
        text.push(c);
    }
    (text, odd_byte.is_empty())
}
