"""Runs each build in turn on the same servers and receiver, and reports medians."""

import argparse
import dataclasses
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import report
from benchmarks.rig import Rig
from benchmarks.scenarios import QUICK, SCENARIOS, Size


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"default: all of {', '.join(SCENARIOS)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--runs", type=int, help="of each measurement (default: 3)")
    parser.add_argument("--chart", type=Path, help="write the throughputs to this SVG file")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - SCENARIOS.keys():
        parser.error(f"there is no scenario {min(unknown)!r}: choose from {', '.join(SCENARIOS)}")
    size = QUICK if arguments.quick else Size()
    size = dataclasses.replace(size, runs=arguments.runs or size.runs)

    runs = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="outbox-bench-") as folder, Rig(folder) as rig:
        for scenario in arguments.scenarios or SCENARIOS:
            for name, figures in SCENARIOS[scenario](rig, size):
                runs[name].append(figures)
                print(f"  {name}, run {len(runs[name])}: {report.line(figures)}", flush=True)
    results = report.medians(runs)
    print(f"\nMedians of {size.runs}\n{report.summary(results)}")
    if arguments.chart:
        arguments.chart.write_text(report.chart(results))


if __name__ == "__main__":
    main()
