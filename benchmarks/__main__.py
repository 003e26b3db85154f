"""Runs each build in turn on the same servers and receiver, and reports medians."""

import argparse
import dataclasses
import json
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks import report
from benchmarks.rig import Rig
from benchmarks.scenarios import QUICK, SCENARIOS, Size
from chaos.builds import CHECKOUT, install
from outbox.errors import OutboxError
from outbox.local.lifetime import interruptible
from outbox.local.servers import Mongod, Redis

_MEASUREMENTS = {one.name: [one] for group in SCENARIOS.values() for one in group}


def main():
    arguments = _parser().parse_args()
    given = {f.name: getattr(arguments, f.name) for f in dataclasses.fields(Size)}
    changes = {name: value for name, value in given.items() if value}
    size = dataclasses.replace(QUICK if arguments.quick else Size(), **changes)
    chosen = [one for group in arguments.scenarios or SCENARIOS.values() for one in group]
    record = arguments.record
    earlier = record.read_text().splitlines() if record and record.exists() else []
    runs, failed = [report.Run(**json.loads(line)) for line in earlier], []
    try:
        builds = [CHECKOUT, *([install(arguments.against)] if arguments.against else [])]
    except OutboxError as error:
        sys.exit(str(error))
    with suppress(KeyboardInterrupt), interruptible(), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="outbox-bench-")))
        mongod = stack.enter_context(Mongod(folder / "mongo", cache_gb=4))
        rig = stack.enter_context(Rig(folder, mongod, stack.enter_context(Redis(folder / "redis"))))
        began = time.monotonic()
        for measurement, build in _in_turn(chosen, builds, size.runs):
            title = f"{measurement.name} ({build.name})"
            try:
                with rig.site(build, **measurement.settings) as site:
                    runs.append(
                        report.Run(measurement.name, build.name, measurement.run(site, size))
                    )
            except Exception:  # The other measurements are still worth their time.
                failed.append(title)
                print(f"{title} FAILED\n{traceback.format_exc()}", flush=True)
                continue
            figures = report.line(runs[-1].figures)
            print(f"{time.monotonic() - began:4.0f} s  {title}: {figures}", flush=True)
            if record:
                with record.open("a") as file:
                    print(json.dumps(runs[-1]._asdict()), file=file)
    print(f"\n{report.summary(runs)}")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


def _in_turn(measurements, builds, runs):
    """The builds take turns to go first, so that a machine that drifts favours neither."""
    for number in range(runs):
        for measurement in measurements:
            if measurement.repeated or number == 0:
                compared = builds if measurement.compared else [CHECKOUT]
                yield from ((measurement, build) for build in compared[:: -1 if number % 2 else 1])


def _scenario(name):
    if not (found := SCENARIOS.get(name) or _MEASUREMENTS.get(name)):
        raise argparse.ArgumentTypeError(f"{name!r} is unknown: choose from {', '.join(SCENARIOS)}")
    return found


def _positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = f"{', '.join(SCENARIOS)}, or one measurement by its printed name (default: all)"
    add("scenarios", nargs="*", type=_scenario, help=names)
    add("--against", metavar="COMMIT", help="install this commit, and measure it in turn with ours")
    add("--quick", action="store_true", help="tiny sizes, to see that it runs")
    add("--record", type=Path, help="add each run to this file, and report on all that it holds")
    for field in dataclasses.fields(Size):
        text = f"{field.metadata['help']} (default: {field.default:,})"
        add(f"--{field.name.replace('_', '-')}", type=_positive, metavar="N", help=text)
    return parser


if __name__ == "__main__":
    main()
