//! One line of styled text. All text enters through `printable`, so none of it can act on a terminal.

use anstyle::{AnsiColor, Style};
use offramp_core::text::printable;
use unicode_width::UnicodeWidthChar;

/// What a piece of text means. Colour only ever repeats what the words say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Strong,
    Faint,
    /// A command, a name or something under way.
    Accent,
    Good,
    Warning,
    Bad,
}

impl Tone {
    fn style(self) -> Style {
        match self {
            Self::Plain => Style::new(),
            Self::Strong => Style::new().bold(),
            Self::Faint => Style::new().dimmed(),
            Self::Accent => AnsiColor::Cyan.on_default(),
            Self::Good => AnsiColor::Green.on_default(),
            Self::Warning => AnsiColor::Yellow.on_default(),
            Self::Bad => AnsiColor::Red.on_default().bold(),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Line(Vec<(char, Tone)>);

impl<T: AsRef<str>> From<T> for Line {
    fn from(text: T) -> Self {
        Self::toned(Tone::Plain, text)
    }
}

impl Line {
    pub fn toned(tone: Tone, text: impl AsRef<str>) -> Self {
        Self::default().and(tone, text)
    }

    /// Returns this line with more text at its end.
    pub fn and(mut self, tone: Tone, text: impl AsRef<str>) -> Self {
        self.0.extend(printable(text.as_ref()).chars().map(|c| (c, tone)));
        self
    }

    pub fn join(mut self, other: impl Into<Line>) -> Self {
        self.0.extend(other.into().0);
        self
    }

    /// Returns a bar such as `████░░░░░░ 2/5`. It is full only when all is done, and empty only when nothing is.
    pub fn progress(done: usize, total: usize) -> Self {
        const CELLS: usize = 10;
        let full = match done {
            _ if done >= total => CELLS,
            0 => 0,
            _ => (done.saturating_mul(CELLS) / total).max(1),
        };
        Self::toned(Tone::Good, "█".repeat(full))
            .and(Tone::Faint, "░".repeat(CELLS - full))
            .and(Tone::Plain, format!(" {done}/{total}"))
    }

    /// Returns the line's width in columns.
    pub fn width(&self) -> usize {
        width(&self.0)
    }

    /// Returns this line with spaces added up to a width.
    pub fn padded(mut self, columns: usize) -> Self {
        let missing = columns.saturating_sub(self.width());
        self.0.extend(std::iter::repeat_n((' ', Tone::Plain), missing));
        self
    }

    /// Breaks at spaces into at least one line. A word that is too long stays whole, so it can be copied.
    pub(super) fn wrap(&self, columns: usize) -> Vec<Line> {
        let (mut lines, mut line, mut used) = (Vec::new(), Vec::new(), 0);
        for word in self.pieces(columns) {
            let visible = width(trimmed(word));
            if used > 0 && visible > 0 && used + visible > columns {
                lines.push(Line(trimmed(&line).to_vec()));
                line.clear();
                used = 0;
            }
            line.extend_from_slice(word);
            used += width(word);
        }
        lines.push(Line(trimmed(&line).to_vec()));
        lines
    }

    /// Splits the line into words with their spaces. A command in backticks is one piece if a line can hold it.
    fn pieces(&self, columns: usize) -> impl Iterator<Item = &[(char, Tone)]> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let mut quoted = false;
            let outside_quotes = rest.iter().take(columns.saturating_add(1)).position(|(c, _)| {
                quoted ^= *c == '`';
                *c == ' ' && !quoted
            });
            let whole =
                outside_quotes.map(|space| space + 1).or((rest.len() <= columns).then_some(rest.len()));
            let word = || rest.iter().position(|(c, _)| *c == ' ').map_or(rest.len(), |space| space + 1);
            let piece;
            (piece, rest) = rest.split_at(whole.unwrap_or_else(word));
            (!piece.is_empty()).then_some(piece)
        })
    }

    pub(super) fn write(&self, out: &mut String) {
        for run in trimmed(&self.0).chunk_by(|a, b| a.1 == b.1) {
            let style = run[0].1.style();
            let text: String = run.iter().map(|(c, _)| c).collect();
            out.push_str(&format!("{style}{text}{style:#}"));
        }
        out.push('\n');
    }
}

fn width(text: &[(char, Tone)]) -> usize {
    text.iter().filter_map(|(c, _)| c.width()).sum()
}

fn trimmed(text: &[(char, Tone)]) -> &[(char, Tone)] {
    &text[..text.iter().rposition(|(c, _)| *c != ' ').map_or(0, |last| last + 1)]
}
