"""The training-step ratios as an SVG bar chart."""

import math
from html import escape

from benchmarks.harness import Table

# Mid tones on no background, so that one file reads on a light and on a dark page.
_INK = "#7a7f87"
_SERIES = {
    "tuned NNX, Equinox": ("#3b82d6", "the faster of tuned Flax NNX and tuned Equinox"),
    "PyTorch": ("#d9730d", "eager PyTorch with fused AdamW"),
}
_WIDTH, _LEFT, _RIGHT, _TOP, _BAR, _GAP = 720, 150, 50, 84, 11, 9


def draw(table: Table) -> str | None:
    """Bars that leave the line of equal speed, on a log scale. None if there is nothing to compare."""
    series = {heading: ratios for heading in _SERIES if (ratios := table.ratios(heading))}
    if not series:
        return None
    powers = [math.log2(ratio) for ratios in series.values() for ratio in ratios.values()]
    low, high = math.floor(min(0, *powers)), math.ceil(max(1, *powers))
    pitch = _BAR * len(series) + _GAP
    bottom = _TOP + pitch * len(table.rows)

    def x_of(ratio: float) -> float:
        return _LEFT + (math.log2(ratio) - low) / (high - low) * (_WIDTH - _LEFT - _RIGHT)

    title = "Training step: nnlib's speed relative to its peers (right of 1x, nnlib is faster)"
    parts = [f"<title>{title}</title>", _text(10, 20, title, 'font-size="14" font-weight="bold"')]
    for power in range(low, high + 1):
        x, opacity = x_of(2**power), 0.25 if power else 1
        parts.append(f'<path d="M{x:.1f} {_TOP - 6}V{bottom}" stroke="{_INK}" stroke-opacity="{opacity}"/>')
        parts.append(_text(x, bottom + 16, f"{2**power:g}x", 'text-anchor="middle"'))
    for row, case in enumerate(table.rows):
        parts.append(_text(10, _TOP + pitch * row + (pitch - _GAP) / 2 + 4, case))
    for index, (heading, ratios) in enumerate(series.items()):
        colour, legend = _SERIES[heading]
        parts += [_bar(10, 22, 34 + 18 * index, colour), _text(28, 44 + 18 * index, f"against {legend}")]
        for row, case in enumerate(table.rows):
            if case in ratios:
                y = _TOP + pitch * row + _BAR * index
                start, end = sorted([x_of(1), x_of(ratios[case])])
                label = _text(end + 4, y + _BAR - 2, f"{ratios[case]:.2f}x", 'font-size="10"')
                parts += [_bar(start, end, y, colour), label]
    size = f'width="{_WIDTH}" height="{bottom + 26}" viewBox="0 0 {_WIDTH} {bottom + 26}"'
    style = f'font-family="sans-serif" font-size="12" fill="{_INK}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>', *parts, "</svg>\n"]
    )


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'


def _bar(start: float, end: float, y: float, colour: str) -> str:
    return f'<rect x="{start:.1f}" y="{y}" width="{end - start:.1f}" height="{_BAR - 1}" fill="{colour}"/>'
