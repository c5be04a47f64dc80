"""The README's chart: steps a second on Postgres, as bars."""

import os
from collections.abc import Iterator
from html import escape
from statistics import median

from benchmarks.steps import SHAPES, Rates

_ROW, _LABELS, _BARS, _PANEL = 26, 120, 240, 320
_COLOURS = {"ours": "#0969da", "bare": "#d0d7de"}


def svg(rates: Rates) -> str:
    width, height = _LABELS + 2 * _PANEL, 70 + _ROW * len(rates)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            'font-family="sans-serif" font-size="13" fill="#1f2328">',
            f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
            f'<text x="12" y="24" font-weight="bold">'
            f"Durable steps a second on Postgres, {os.cpu_count()} cores</text>",
            *_marks(rates),
            "</svg>\n",
        ]
    )


def _marks(rates: Rates) -> Iterator[str]:
    for row, entrant in enumerate(rates):
        yield f'<text x="12" y="{76 + row * _ROW}">{escape(entrant.name)}</text>'
    for panel, (shape, (runs, count)) in enumerate(SHAPES.items()):
        left, medians = (
            _LABELS + panel * _PANEL,
            {entrant: median(own[shape]) for entrant, own in rates.items()},
        )
        heading = (
            f"One run of {count} steps"
            if runs == 1
            else f"{runs} runs of {count} steps, started together"
        )
        yield f'<text x="{left}" y="52" fill="#59636e">{heading}</text>'
        for row, (entrant, rate) in enumerate(medians.items()):
            top, length = 62 + row * _ROW, round(_BARS * rate / max(medians.values()))
            colour = _COLOURS.get(entrant.module, "#818b98")
            yield f'<rect x="{left}" y="{top}" width="{length}" height="19" fill="{colour}"/>'
            yield f'<text x="{left + length + 6}" y="{top + 14}">{rate:,.0f}</text>'
