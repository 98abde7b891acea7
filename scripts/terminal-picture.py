#!/usr/bin/env python3
"""Draws captured terminal output as an SVG, for the README.

In an 80-column tmux window, run the commands to show, then:

    tmux capture-pane -e -p | scripts/terminal-picture.py > docs/images/status.svg
"""

import re
import sys
from html import escape

COLUMNS, CELL, LINE, MARGIN = 80, 8.4, 19, 20
BACKGROUND, PLAIN, FAINT = "#14181f", "#dbe1e8", "#8b96a3"
COLOURS = {31: "#ff7b72", 32: "#56d364", 33: "#e3b341", 36: "#5cc8e6"}
FONTS = "ui-monospace, SFMono-Regular, Menlo, Consolas, 'DejaVu Sans Mono', monospace"


def restyle(style: set[int], codes: str) -> None:
    for code in (int(code or 0) for code in codes.split(";")):
        if code == 0:
            style.clear()
        elif code == 39 or code in COLOURS:
            style.difference_update(COLOURS)
        style.add(code)


def draw_line(line: str, row: int, style: set[int]) -> str:
    """Places each run of text by its column, so that the picture lines up in any font."""
    spans, column = [], 0
    for index, piece in enumerate(re.split(r"\x1b\[([0-9;]*)m", line)):
        if index % 2:
            restyle(style, piece)
            continue
        colour = next((COLOURS[code] for code in style if code in COLOURS), FAINT if 2 in style else PLAIN)
        weight = ' font-weight="bold"' if 1 in style else ""
        for run in re.finditer(r"\S+( \S+)*", piece):
            x, width = MARGIN + (column + run.start()) * CELL, len(run[0]) * CELL
            place = f'x="{x:.1f}" y="{MARGIN + row * LINE + 14}" textLength="{width:.1f}"'
            spans.append(f'<text {place} fill="{colour}"{weight}>{escape(run[0])}</text>')
        column += len(piece)
    return "".join(spans)


def main() -> None:
    lines = sys.stdin.read().rstrip().splitlines()
    width, height = round(COLUMNS * CELL) + 2 * MARGIN, len(lines) * LINE + 2 * MARGIN
    size = f'width="{width}" height="{height}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}"')
    print(f'  font-family="{FONTS}" font-size="14">')
    print(f'<rect {size} rx="8" fill="{BACKGROUND}"/>')
    style: set[int] = set()
    for row, line in enumerate(lines):
        print(draw_line(line, row, style))
    print("</svg>")


if __name__ == "__main__":
    main()
