//! Lays lines out for a width: paragraphs, hanging indents and tables.

use super::line::{Line, Tone};

const GAP: usize = 2;
/// Text is never wrapped narrower than this.
const NARROWEST: usize = 20;

#[derive(Debug, Clone)]
pub struct Page {
    width: usize,
    lines: Vec<Line>,
}

impl Page {
    pub fn new(width: usize) -> Self {
        Self { width, lines: Vec::new() }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    #[cfg(feature = "aws")]
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Adds a line that is never wrapped, such as a command to copy.
    pub fn line(&mut self, line: impl Into<Line>) -> &mut Self {
        self.lines.push(line.into());
        self
    }

    /// Adds an empty line, but never at the top and never two in a row.
    pub fn gap(&mut self) -> &mut Self {
        if self.lines.last().is_some_and(|line| line.width() > 0) {
            self.lines.push(Line::default());
        }
        self
    }

    pub fn heading(&mut self, text: impl AsRef<str>) -> &mut Self {
        self.gap().text(Line::toned(Tone::Strong, text))
    }

    /// Adds a wrapped paragraph.
    pub fn text(&mut self, text: impl Into<Line>) -> &mut Self {
        self.hang("", text)
    }

    /// Adds a label, and beside it wrapped text that keeps its left edge. Spaces as a label indent a paragraph.
    pub fn hang(&mut self, label: impl Into<Line>, text: impl Into<Line>) -> &mut Self {
        let mut label = label.into();
        let indent = label.width();
        for line in text.into().wrap(self.width.saturating_sub(indent).max(NARROWEST)) {
            self.lines.push(std::mem::take(&mut label).padded(indent).join(line));
        }
        self
    }

    /// Adds the lines of a narrower page, each behind a margin.
    pub fn nest(&mut self, margin: &Line, inner: Page) -> &mut Self {
        self.lines.extend(inner.lines.into_iter().map(|line| margin.clone().join(line)));
        self
    }

    /// Adds aligned columns, under headers unless there are none. No cell is ever cut: the last column wraps, and moves
    /// below its row when the others leave it too little room.
    pub fn table(&mut self, headers: &[&str], rows: impl IntoIterator<Item = Vec<Line>>) -> &mut Self {
        let header: Vec<Line> = headers.iter().map(|text| Line::toned(Tone::Faint, text)).collect();
        let rows: Vec<Vec<Line>> = [header].into_iter().chain(rows).filter(|row| !row.is_empty()).collect();
        let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
        let widest = |column| rows.iter().filter_map(|row| row.get(column)).map(Line::width).max();
        let mut widths: Vec<usize> = (0..columns).filter_map(widest).collect();
        let needed = widths.pop().unwrap_or(0).min(NARROWEST);
        let fits = widths.iter().map(|width| width + GAP).sum::<usize>() + needed <= self.width;
        for mut row in rows {
            row.resize(columns, Line::default());
            let last = row.pop().unwrap_or_default();
            let cells = row.into_iter().zip(&widths).map(|(cell, width)| cell.padded(width + GAP));
            let start = cells.fold(Line::default(), Line::join);
            if fits {
                self.hang(start, last);
            } else if last.width() == 0 {
                self.line(start);
            } else {
                self.line(start).hang("    ", last);
            }
        }
        self
    }

    pub(super) fn styled(&self) -> String {
        let mut out = String::new();
        self.lines.iter().for_each(|line| line.write(&mut out));
        out
    }

    /// Returns the page without styles, as a pipe gets it.
    #[cfg_attr(not(test), allow(dead_code, reason = "for tests and the fuzzer"))]
    pub fn plain(&self) -> String {
        anstream::adapter::strip_str(&self.styled()).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(cells: &[&str]) -> Vec<Line> {
        cells.iter().map(Line::from).collect()
    }

    #[test]
    fn wrapped_text_keeps_its_left_edge_and_counts_wide_characters_twice() {
        let mut page = Page::new(25);
        page.hang("fix: ", "日本語日本語 日本語日 and a-word-that-is-far-too-long end");
        assert_eq!(
            page.plain(),
            "fix: 日本語日本語\n     日本語日 and\n     a-word-that-is-far-too-long\n     end\n"
        );
    }

    #[test]
    fn a_command_in_backticks_is_broken_only_if_no_line_can_hold_it() {
        let wrapped = |text| Page::new(20).text(text).plain();
        assert_eq!(wrapped("Then run `offramp status`, or wait."), "Then run\n`offramp status`, or\nwait.\n");
        assert_eq!(wrapped("Run `offramp replay --list --long`"), "Run `offramp replay\n--list --long`\n");
    }

    #[test]
    fn outside_text_cannot_move_the_cursor_or_start_a_line() {
        assert_eq!(Page::new(80).text("a\u{1b}[2J\nb").styled(), "a\\u{1b}[2J\\nb\n");
    }

    #[test]
    fn a_table_wraps_its_last_column_or_moves_it_below() {
        let rows = || [row(&["node-1", "waits for a budget that allows nothing"]), row(&["n2"])];
        assert_eq!(
            Page::new(30).table(&["NODE", "WHY"], rows()).plain(),
            "NODE    WHY\nnode-1  waits for a budget\n        that allows nothing\nn2\n"
        );
        assert_eq!(
            Page::new(26).table(&[], rows()).plain(),
            "node-1\n    waits for a budget\n    that allows nothing\nn2\n"
        );
    }

    #[test]
    fn a_bar_is_full_or_empty_only_at_the_ends() {
        let bar = |done, total| Page::new(80).line(Line::progress(done, total)).plain();
        assert_eq!(bar(0, 50), "░░░░░░░░░░ 0/50\n");
        assert_eq!(bar(1, 50), "█░░░░░░░░░ 1/50\n");
        assert_eq!(bar(49, 50), "█████████░ 49/50\n");
        assert_eq!(bar(0, 0), "██████████ 0/0\n");
    }
}
