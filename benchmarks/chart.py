"""Renders horizontal SVG bar charts in colours that are legible on light and dark pages."""

from dataclasses import dataclass
from html import escape

_WIDTH, _BAR_X, _MAX_BAR_WIDTH, _ROW_HEIGHT = 760, 190, 430, 22
# The grey has a contrast above 4 with both white and GitHub's dark background.
_STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#737b85}.title{font-weight:600;font-size:14px}"
    "rect{fill:#8c959f}rect.ours{fill:#2f81f7}"
)


@dataclass
class Bar:
    label: str
    value: float
    text: str  # the formatted value
    highlighted: bool = False


def render_bar_chart(panels, description):
    """`panels` maps each title to its bars. Every panel has its own scale, from zero."""
    elements, y = [], 0
    for title, bars in panels.items():
        y += _ROW_HEIGHT
        elements.append(f'<text class="title" x="8" y="{y}">{escape(title)}</text>')
        max_value = max(bar.value for bar in bars) or 1
        for bar in bars:
            y += _ROW_HEIGHT
            elements.append(_render_row(bar, max(_MAX_BAR_WIDTH * bar.value / max_value, 1), y))
        y += _ROW_HEIGHT // 2
    size = f'width="{_WIDTH}" height="{y}" viewBox="0 0 {_WIDTH} {y}"'
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">'
    title = f"<title>{escape(description)}</title>"
    return "\n".join([opening_tag, title, f"<style>{_STYLE}</style>", *elements, "</svg>\n"])


def _render_row(bar, length, y):
    class_attribute = ' class="ours"' if bar.highlighted else ""
    return (
        f'<text x="{_BAR_X - 8}" y="{y}" text-anchor="end">{escape(bar.label)}</text>'
        f'<rect{class_attribute} x="{_BAR_X}" y="{y - 13}" width="{length:.1f}"'
        ' height="16" rx="2"/>'
        f'<text x="{_BAR_X + length + 6:.1f}" y="{y}">{escape(bar.text)}</text>'
    )
