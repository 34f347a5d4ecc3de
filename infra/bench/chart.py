"""The comparison as an SVG: a panel of bars for each workload."""

from html import escape

_LABELS, _PANEL, _ROW, _TOP = 130, 230, 26, 58


def draw(title: str, medians: dict[str, dict[str, float]], workloads: list[str]) -> str:
    """`medians` is by engine, then by workload. The first engine stands out."""
    width, height = _LABELS + _PANEL * len(workloads), _TOP + _ROW * len(medians) + 8
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>', _text(10, 20, title)]
    parts += [_text(10, _TOP + _ROW * row + 14, name) for row, name in enumerate(medians)]
    for column, workload in enumerate(workloads):
        x, most = _LABELS + _PANEL * column, max(rates.get(workload, 0) for rates in medians.values())
        parts.append(_text(x, _TOP - 10, workload, ' font-weight="bold"'))
        for row, rates in enumerate(medians.values()):
            if workload in rates:
                y, length = _TOP + _ROW * row, round((_PANEL - 55) * rates[workload] / most)
                parts.append(
                    f'<rect x="{x}" y="{y}" width="{length}" height="19" fill="{"#9aa5b1" if row else "#1f6feb"}"/>'
                )
                parts.append(_text(x + length + 5, y + 14, f"{rates[workload]:,.0f}"))
    size = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13" fill="#1f2328"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def _text(x: int, y: int, text: str, more: str = "") -> str:
    return f'<text x="{x}" y="{y}"{more}>{escape(text)}</text>'
