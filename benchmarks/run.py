"""Measure taskhub beside its peers, and rewrite the figures in docs/performance.md.

A run of some servers or sections replaces only those, and needs an earlier run of the rest.
"""

import argparse
import json
import sys
import traceback

import psutil
import report
from systems import ROOT, SERVERS
from trials import SECTIONS, import_time

SAVED = ROOT / ".nox/bench.json"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--server", action="append", choices=[server.name for server in SERVERS])
parser.add_argument("--section", action="append", choices=[each.__name__ for each in SECTIONS])
parser.add_argument("--rounds", type=int, default=3, help="of the side-by-side trials")
args = parser.parse_args()

results = {section.__name__: {server.name: {} for server in SERVERS} for section in SECTIONS}
if SAVED.exists():
    results |= json.loads(SAVED.read_text())
for server in SERVERS:
    if server.name not in (args.server or [server.name]):
        continue
    with server.running() as fresh:
        for section in SECTIONS:
            if section.__name__ not in (args.section or [section.__name__]):
                continue
            rows = {}
            psutil.cpu_times_percent()
            try:
                for row, column, figure in section(server, fresh, args.rounds):
                    rows.setdefault(row, {})[column] = figure
                    print(
                        f"{server.name:9}{row:48}{column:9}{report.number(figure):>10}", flush=True
                    )
            except Exception:  # the other sections go on
                traceback.print_exc()
                rows = {}
            if (stolen := getattr(psutil.cpu_times_percent(), "steal", 0)) > 1:
                print(f"the host took {stolen}% of the CPU: run {section.__name__} again")
            results[section.__name__][server.name] = rows
            SAVED.write_text(json.dumps(results))

if missing := [f"{s} on {name}" for s in results for name, rows in results[s].items() if not rows]:
    sys.exit(f"the page is unchanged, for lack of: {', '.join(missing)}")
report.write(results, import_time())
