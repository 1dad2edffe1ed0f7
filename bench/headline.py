"""runbus beside its peers, on the four workloads of `agui_load.py`, in one run:  python -m bench.headline"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from operator import itemgetter
from pathlib import Path

from bench.peers import PEERS


def measure(name, seconds, workload, *levels):
    """Each measurement gets a fresh server, with an empty store."""
    with tempfile.TemporaryDirectory() as directory, PEERS[name](Path(directory)) as (target, processes):
        command = [sys.executable, "-m", "bench.agui_load", *target, "-w", workload, "--seconds", seconds]
        command += ["--repeats", 1, "--pids", *(each.pid for each in processes)]
        command += ["--levels", *levels] if levels else []
        output = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if output.returncode:
        sys.exit(f"{name} failed on {workload}: {output.stdout}{output.stderr}")
    print(f"{name}: {output.stdout.strip()}", file=sys.stderr)
    return json.loads(output.stdout)


def compare(options):
    """Peers take turns in each round, because a shared machine's speed drifts by more than they differ."""

    def medians(figure_of, *workload, rounds=options.rounds):
        turns = [
            [figure_of(measure(name, options.seconds, *workload)) for name in options.peers] for _ in range(rounds)
        ]
        return dict(zip(options.peers, map(statistics.median, zip(*turns, strict=True)), strict=True))

    columns, level = {}, options.first_level
    for workload, (column, member) in FIGURES.items():
        if workload in options.workloads:
            columns[column] = medians(itemgetter(member), workload)
    if "paced" in options.workloads:
        levels = range(level, 3001, options.step)
        columns["paced capacity"] = medians(itemgetter("capacity"), "paced", *levels, rounds=1)
        level = columns["paced capacity"].get("redis") or level
        columns["CPU µs per paced token"] = medians(_cpu_per_token, "paced", level)
    return columns, level


def _cpu_per_token(result):
    return result["levels"][0]["server_cpu_us_per_event"]


FIGURES = {
    "burst": ("burst events/s", "events_per_s"),
    "short": ("short runs/s", "runs_per_s"),
    "first": ("first token p50, ms", "first_p50_ms"),
}
TARGETS = [
    ("burst events/s", "direct", "at least", 3),
    ("burst events/s", "redis", "at least", 4),
    ("short runs/s", "redis", "at least", 1.2),
    ("first token p50, ms", "redis", "at most", 3),
    ("paced capacity", "redis", "at least", 2),
    ("CPU µs per paced token", "redis", "at most", 0.5),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["direct", "redis", "runbus"])
    parser.add_argument("--workloads", nargs="+", default=["burst", "short", "first", "paced"])
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--first-level", type=int, default=100, help="paced: where the climb starts")
    parser.add_argument("--step", type=int, default=100, help="paced: how far apart its levels are")
    parser.add_argument("--rounds", type=int, default=3, help="each figure but paced capacity is their median")
    options = parser.parse_args()
    columns, level = compare(options)
    print(f"\n| | {' | '.join(columns)} |\n| --- |{' --: |' * len(columns)}")
    for name in options.peers:
        cells = [f"{each[name]:,.{2 if 0 < each[name] < 10 else 0}f}" for each in columns.values()]
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nCPU is that of all server processes, at {level} concurrent runs.\n")
    for column, other, sense, goal in TARGETS:
        ours, theirs = (columns.get(column, {}).get(name) for name in ("runbus", other))
        if ours is not None and theirs:
            met = ours / theirs >= goal if sense == "at least" else ours / theirs <= goal
            print(
                f"{column}: {ours / theirs:.2f}x {other}; the target is {sense} {goal}x: {'met' if met else 'MISSED'}"
            )


if __name__ == "__main__":
    main()
