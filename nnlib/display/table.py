"""A table that shows as text at a prompt and as HTML in a notebook."""

import html
from collections.abc import Sequence
from typing import NamedTuple

# No colour is set, so the table follows the page's theme.
_CELL = "padding:.15em .7em;border:0;white-space:pre;font-variant-numeric:tabular-nums;"
_RULE = "border-bottom:1px solid rgba(128,128,128,.5);"


class Table(NamedTuple):
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int  # how many columns hold words; the others hold numbers
    caption: str = ""

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.head, *self.rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if i < self.words else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in (self.head, ["-" * width for width in widths], *self.rows)
        ]
        return "\n".join(filter(None, [*(lines if self.rows else ()), self.caption]))

    def html(self) -> str:
        def line(tag: str, row: Sequence[str], style: str) -> str:
            cells = (
                f'<{tag} style="{style}text-align:{"left" if i < self.words else "right"}">'
                f"{html.escape(cell)}</{tag}>"
                for i, cell in enumerate(row)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", row, _CELL) for row in self.rows)
        table = (
            '<table style="border-collapse:collapse;table-layout:auto;margin:0">'
            f"<thead>{line('th', self.head, _CELL + _RULE)}</thead><tbody>{body}</tbody></table>"
        )
        # Without these classes, Jupyter would typeset a name that holds two dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto;font-family:monospace">'
            f'{table if self.rows else ""}<div style="padding:.4em .7em">{html.escape(self.caption)}</div></div>'
        )


def scaled(value: float, step: int, units: Sequence[str]) -> str:
    """`value` to three or four digits, in the largest of `units` that it reaches."""
    power = next((i for i in range(len(units)) if value < step ** (i + 1)), len(units) - 1)
    value /= step**power
    return f"{value:.{0 if power == 0 or value >= 100 else 1 if value >= 10 else 2}f} {units[power]}".strip()


def show_bytes(count: int) -> str:
    return scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])
