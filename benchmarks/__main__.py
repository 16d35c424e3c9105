"""Runs sections of the benchmark, and prints each as a Markdown table of medians."""

import argparse
from collections.abc import Callable
from statistics import median

from benchmarks import adapting, backlog, calls, capacity, crowd, fleets, order, shapes, stray
from benchmarks.rig import Figures, Rows

# name: its rows, and how many times each is measured
SECTIONS: dict[str, tuple[Callable[[], Rows], int]] = {
    "peers": (backlog.against_peers, 3),
    "overhead": (capacity.overhead, 1),
    "decisions": (calls.decisions, 3),
    "algorithms": (shapes.algorithms, 1),
    "adapting": (adapting.adapting, 1),
    "stray": (stray.create_rows, 1),
    "coroutines": (calls.coroutines, 1),
    "commands": (calls.commands, 3),
    "idle": (capacity.idle, 1),
    "sharing": (backlog.sharing, 1),
    "variants": (backlog.variants, 1),
    "top-rate": (backlog.top_rate, 1),
    "slow": (backlog.slow, 1),
    "flood": (capacity.flood, 1),
    "fleets": (fleets.fleets, 1),
    "order": (order.order, 1),
    "crowd": (crowd.crowd, 1),
    "scale": (capacity.scale, 1),
}


def table(title: str, results: dict[str, list[Figures]]) -> str:
    columns = list(dict.fromkeys(column for runs in results.values() for column in runs[0]))
    lines = [[title, *columns], ["---", *["--:"] * len(columns)]]
    for name, runs in results.items():
        middles = (median(run[column] for run in runs) if column in runs[0] else None for column in columns)
        lines.append([name, *("" if x is None else f"{x:,.0f}" if x >= 1000 else f"{x:.3g}" for x in middles)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default all")
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--only", action="append", help="only rows whose name contains this")
    options = parser.parse_args()
    for title in set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {title!r}")
    for title in options.sections or SECTIONS:
        make, repeats = SECTIONS[title]
        rows = {name: row for name, row in make().items() if any(part in name for part in options.only or [""])}
        results: dict[str, list[Figures]] = {name: [] for name in rows}
        for _ in range(options.repeats or repeats):  # rows take turns, so that drift touches all alike
            for name, measure in rows.items():
                results[name].append(measure())
        print(table(title, results), end="\n\n", flush=True)


main()
