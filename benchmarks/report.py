"""The tables and the chart of docs/performance.md."""

import os
import platform
import re
from html import escape

from systems import ROOT

COLUMNS = {
    "rate": "drain",
    "two": "drain, 2 processes",
    "cpu": "CPU µs/job",
    "enqueue": "enqueue",
    "bulk": "bulk",
    "latency": "idle p50, ms",
    "memory": "RSS, MB",
}
TITLES = {
    "workloads": "Other workloads",
    "features": "Features",
    "operating": "Operating",
    "footprint": "Backlogs and footprint",
}


def write(results: dict, import_ms: float) -> None:
    """`results` has figures by section, server, row and column."""
    duel = results["side_by_side"]
    emulated = " MongoDB is emulated (x86-64 under QEMU)." * (platform.machine() != "x86_64")
    parts = [
        f"Measured on {os.cpu_count()} {platform.machine()} cores, shared with the servers, and "
        f"Python {platform.python_version()}.{emulated} `import taskhub` takes {import_ms:.0f} ms.",
        "### Times the best peer",
        table(
            [
                "server",
                "drain, `keep=0`",
                "drain, defaults",
                "one enqueue",
                "bulk enqueue",
                "idle latency (lower is better)",
            ],
            [
                [
                    server,
                    *(f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x" for ratio in ratios(rows)),
                ]
                for server, rows in duel.items()
            ],
        ),
        "![Jobs drained each second, by queue and server](performance.svg)",
        "### Side by side",
        table(
            ["server", "queue", *COLUMNS.values()],
            [
                [server, row, *(number(cells.get(c)) for c in COLUMNS)]
                for server, rows in duel.items()
                for row, cells in rows.items()
            ],
            text=2,
        ),
    ]
    for section, title in TITLES.items():
        servers = results[section]
        names = dict.fromkeys(row for rows in servers.values() for row in rows)
        body = [[row, *(pair(rows.get(row, {})) for rows in servers.values())] for row in names]
        parts += [f"### {title}", table(["", *servers], body)]
    page = ROOT / "docs/performance.md"
    figures = "\n\n".join(["<!-- figures -->", *parts, "<!-- /figures -->"])
    page.write_text(re.sub(r"(?s)<!-- figures -->.*<!-- /figures -->", figures, page.read_text()))
    page.with_suffix(".svg").write_text(chart(duel))


def ratios(rows: dict) -> list[float]:
    ours, peers = rows["taskhub"], [cells for row, cells in rows.items() if "taskhub" not in row]
    best = {column: max(peer[column] for peer in peers) for column in ("rate", "enqueue", "bulk")}
    return [
        rows["taskhub, keep=0"]["rate"] / best["rate"],
        ours["rate"] / best["rate"],
        ours["enqueue"] / best["enqueue"],
        ours["bulk"] / best["bulk"],
        ours["latency"] / min(peer["latency"] for peer in peers),
    ]


def number(figure: float | None) -> str:
    if figure is None:
        return ""
    return (
        f"{float(f'{figure:.3g}'):,.0f}"
        if figure >= 100
        else f"{figure:.{1 if figure >= 10 else 2}f}"
    )


def pair(cells: dict) -> str:
    return number(cells.get("taskhub")) + (f" ({number(cells['peer'])})" if "peer" in cells else "")


def table(head: list[str], rows: list[list[str]], text: int = 1) -> str:
    rule = ["---"] * text + ["--:"] * (len(head) - text)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))


def chart(duel: dict) -> str:
    shapes, y = [], 8
    for server, rows in duel.items():
        y += 26
        shapes.append(
            f'<text x="16" y="{y}" font-weight="600">{server}: jobs drained each second</text>'
        )
        most = max(cells["rate"] for cells in rows.values())
        for row, cells in sorted(rows.items(), key=lambda item: -item[1]["rate"]):
            y += 22
            width, fill = 460 * cells["rate"] / most, "#2563eb" if "taskhub" in row else "#94a3b8"
            shapes += [
                f'<text x="140" y="{y}" text-anchor="end">{escape(row)}</text>',
                f'<rect x="150" y="{y - 13}" width="{width:.0f}" height="17" fill="{fill}"/>',
                f'<text x="{156 + width:.0f}" y="{y}">{number(cells["rate"])}</text>',
            ]
        y += 8
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="690" height="{y + 10}" fill="#0f172a" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="#fff"/>'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])
