"""Draws the chart in docs/performance.md from that page's own first table."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def main():
    section = (DOCS / "performance.md").read_text("utf-8").partition("(step.png)")[2]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)
    head, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in table[0].splitlines()
    )
    rows = [dict(zip(head, row, strict=True)) for row in rows if row[1]]
    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    for offset, name in ((-0.2, "gradtx"), (0.2, "optax")):
        times = [float(row[f"{name} ms"]) for row in rows]
        axes.bar_label(
            axes.barh([n + offset for n in range(len(rows))], times, 0.4, label=name),
            fmt="%.0f",
            padding=2,
        )
    axes.set_yticks(range(len(rows)), [row["Recipe"] for row in rows])
    axes.set_xlabel("ms a step, 25M float32 parameters, two CPU cores")
    axes.margins(x=0.08)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(DOCS / "step.png", dpi=110)


if __name__ == "__main__":
    main()
