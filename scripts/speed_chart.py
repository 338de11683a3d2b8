"""Draws the first table of docs/performance.md as a bar chart in SVG."""

import itertools
import math
import re
from dataclasses import dataclass
from html import escape

PHASES = (("Reading a prompt", "#2a6fdb"), ("Generating", "#d9730d"))
LABELS, PANEL, GAP, TOP, ROW = 200, 260, 24, 62, 20


@dataclass(frozen=True)
class Row:
    model: str
    ratios: tuple[float, float]


def read_table(markdown: str) -> tuple[str, list[Row]]:
    """The processor, which heads the first column, and the rows."""
    table = itertools.dropwhile(lambda line: not line.startswith("|"), markdown.splitlines())
    lines = itertools.takewhile(lambda line: line.startswith("|"), table)
    names, _, *rows = (re.split(r"\s*\|\s*", line.strip("| ")) for line in lines)
    prefill, decode = (at for at, name in enumerate(names) if name == "Ratio")
    return names[0], [Row(row[0], (float(row[prefill]), float(row[decode]))) for row in rows]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def draw(processor: str, rows: list[Row]) -> str:
    bottom, width = TOP + ROW * len(rows), LABELS + 2 * PANEL + GAP
    unit = (PANEL - 40) / math.ceil(max(max(row.ratios) for row in rows))
    title = f"Tokens per second, as a multiple of llama.cpp's, on {processor}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 26}" width="{width}"'
        ' role="img" font-family="sans-serif" font-size="12" fill="#222">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(12, 22, title, ' font-size="13" font-weight="bold"'),
    ]
    for number, row in enumerate(rows):
        parts.append(text(LABELS - 10, TOP + ROW * number + 14, row.model, ' text-anchor="end"'))
    for phase, (name, colour) in enumerate(PHASES):
        left = LABELS + phase * (PANEL + GAP)
        parts.append(text(left, TOP - 10, name, f' font-weight="bold" fill="{colour}"'))
        for number, row in enumerate(rows):
            y, length = TOP + ROW * number, unit * row.ratios[phase]
            parts.append(f'<rect x="{left}" y="{y + 3}" width="{length:.1f}" height="14" fill="{colour}"/>')
            parts.append(text(left + max(length, unit) + 5, y + 14, f"{row.ratios[phase]:.2f}"))
        parts.append(f'<path d="M{left + unit:.1f} {TOP}V{bottom + 4}" stroke="#222" stroke-dasharray="3 2"/>')
        parts.append(text(left + unit, bottom + 18, "llama.cpp", ' text-anchor="middle"'))
    return "\n".join([*parts, "</svg>\n"])
