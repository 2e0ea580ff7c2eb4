"""Alternating runs, medians, and their presentation."""

import statistics
from html import escape


def alternate(runs, measures):
    """Run each of `measures` in turn, `runs` times over, and return the medians."""
    samples = {name: [] for name in measures}
    for _ in range(runs):
        for name, measure in measures.items():
            samples[name].append(measure())
    for name, values in samples.items():
        print(f"  {name}: {', '.join(f'{value:,.2f}' for value in values)}", flush=True)
    return {name: statistics.median(values) for name, values in samples.items()}


def table(title, values, unit, baseline=None):
    print(f"\n{title}")
    for name, value in values.items():
        ratio = (
            f"  {value / values[baseline]:.2f} of {baseline}"
            if baseline and name != baseline
            else ""
        )
        print(f"  {name:52}{value:>12,.{0 if value >= 100 else 2}f} {unit}{ratio}", flush=True)
    print()


def chart(title, values, highlight):
    """A bar chart in SVG, with its own background so that it suits any theme."""
    peak, rows = max(values.values()), []
    for index, (name, value) in enumerate(sorted(values.items(), key=lambda item: -item[1])):
        y, width = 44 + 28 * index, 380 * value / peak
        colour = "#2e7d5b" if name == highlight else "#9aa3ad"
        rows.append(
            f'<text x="170" y="{y + 14}" text-anchor="end">{escape(name)}</text>'
            f'<rect x="180" y="{y}" width="{width:.0f}" height="20" fill="{colour}"/>'
            f'<text x="{186 + width:.0f}" y="{y + 14}">{value:,.0f}</text>'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{54 + 28 * len(rows)}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>\n'
        f'<text x="16" y="26" font-weight="bold">{escape(title)}</text>\n'
        + "\n".join(rows)
        + "\n</svg>\n"
    )
