"""Measure taskhub beside its peers. A whole run rewrites the figures in docs/performance.md."""

import argparse

import report
from systems import SERVERS
from trials import SECTIONS, import_time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--server", action="append", choices=[server.name for server in SERVERS])
parser.add_argument("--section", action="append", choices=[each.__name__ for each in SECTIONS])
parser.add_argument("--rounds", type=int, default=3, help="of the side-by-side trials")
args = parser.parse_args()

results = {}
for server in SERVERS:
    if server.name not in (args.server or [server.name]):
        continue
    with server.running() as fresh:
        for section in SECTIONS:
            if section.__name__ not in (args.section or [section.__name__]):
                continue
            rows = results.setdefault(section.__name__, {}).setdefault(server.name, {})
            for row, column, figure in section(server, fresh, args.rounds):
                rows.setdefault(row, {})[column] = figure
                print(f"{server.name:9}{row:48}{column:9}{report.number(figure):>10}", flush=True)
if not (args.server or args.section):
    report.write(results, import_time())
