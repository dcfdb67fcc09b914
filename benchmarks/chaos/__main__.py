"""Puts seeded random faults into real runs, on a cluster of its own, and counts what the trainer got wrong.

The seed fixes the faults, their targets and their delays. What a run is doing at that instant still varies.
"""

import argparse
import collections
import functools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.chaos import defects, run, schedule, workload
from benchmarks.harness.tables import table
from dev.cluster.local import LocalCluster


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=50, help="inject at least this many")
    parser.add_argument("--at-once", type=int, default=3, help="runs at a time, unless a fault is cluster-wide")
    parser.add_argument("--evidence", type=Path, help="where to keep bad runs; by default a new temporary folder")
    parser.add_argument("--plant", action="store_true", help="instead, test the judge on planted defects")
    options = parser.parse_args()
    if min(options.faults, options.at_once) < 1:
        parser.error("--faults and --at-once must be at least 1")
    evidence = options.evidence or Path(tempfile.gettempdir(), f"chaos-{options.seed}-{time.time():.0f}")

    with LocalCluster.temporary() as cluster, tempfile.TemporaryDirectory(prefix="chaos-twins-") as twins_root:
        perform = functools.partial(run.perform, cluster, workload.Twins(Path(twins_root)), evidence)
        if options.plant:
            return _plant(perform, options.at_once)
        return _sweep(perform, options.seed, options.faults, options.at_once)


def _sweep(perform: Callable[..., run.Result], seed: int, faults: int, at_once: int) -> int:
    def perform_and_describe(scenario: schedule.Scenario) -> run.Result:
        result = perform(scenario)
        print(_describe(result), file=sys.stderr)
        return result

    started = time.monotonic()
    scenarios = schedule.scenarios(random.Random(seed))
    results: list[run.Result] = []
    # A fault that comes after its run has ended is not counted, and another takes its place.
    while (missing := faults - sum(len(result.blows) for result in results)) > 0:
        batch = list(_holding(missing, scenarios))
        with ThreadPoolExecutor(at_once) as threads:
            done = list(threads.map(perform_and_describe, [each for each in batch if not each.is_cluster_wide]))
        done += [perform_and_describe(each) for each in batch if each.is_cluster_wide]
        results += done
        if not any(result.blows for result in done) and any(result.findings for result in done):
            break
    print(_summary(results, seed, time.monotonic() - started))
    return 1 if any(result.findings for result in results) else 0


def _plant(perform: Callable[..., run.Result], at_once: int) -> int:
    with ThreadPoolExecutor(at_once) as threads:
        results = list(threads.map(lambda defect: perform(defect.scenario, defect), defects.DEFECTS))
    rows = []
    missed = 0
    for defect, result in zip(defects.DEFECTS, results, strict=True):
        found = sorted({kind for kind, _ in result.findings})
        missed += defect.finding not in found
        rows.append([defect.name, defect.finding, ", ".join(found) or "nothing"])
    print(table(["Planted defect", "Must give", "Gave"], rows))
    return 1 if missed else 0


def _holding(faults: int, scenarios: Iterator[schedule.Scenario]) -> Iterator[schedule.Scenario]:
    while faults > 0:
        yield (scenario := next(scenarios))
        faults -= len(scenario.faults)


def _describe(result: run.Result) -> str:
    faults = ", ".join(f"{blow.fault.kind.name} ({blow.fault.moment})" for blow in result.blows)
    kind_of_run = result.scenario.library + (", elastic" if result.scenario.is_elastic else "")
    lines = [f"{kind_of_run}: {faults} -> {', '.join(result.outcomes) or 'no end'}"]
    lines += [f"  {kind.upper()}: {text}" for kind, text in result.findings]
    return "\n".join(lines + ([f"  Evidence: {result.evidence}"] if result.evidence else []))


def _summary(results: list[run.Result], seed: int, seconds: float) -> str:
    faults = [blow.fault for result in results for blow in result.blows]
    found = collections.Counter(kind for result in results for kind, _ in result.findings)
    counts = {
        "seed": seed,
        "runs": len(results),
        "faults": len(faults),
        "under a framework": sum(len(result.blows) for result in results if result.scenario.library != "numpy"),
        "resizes": sum(result.outcomes.count("resized") for result in results),
        "steps compared": sum(result.steps_compared for result in results),
        **{kind: found[kind] for kind in run.FINDINGS},
    }
    waits = collections.defaultdict(list)
    for result in results:
        if result.seconds_to_error is not None:
            waits[result.blows[0].fault.kind.name].append(result.seconds_to_error)
    rows = [
        [
            kind,
            str(count),
            ", ".join(sorted({fault.moment for fault in faults if fault.kind.name == kind})),
            ", ".join(f"{wait:.1f}" for wait in waits.get(kind, [])),
        ]
        for kind, count in sorted(collections.Counter(fault.kind.name for fault in faults).items())
    ]
    blocks = [
        table([name.capitalize() for name in counts], [list(map(str, counts.values()))]),
        table(["Fault", "Times", "Moments", "Seconds to the error, in runs that may not restart"], rows),
    ]
    # A stall is no fault until its time-out has passed.
    delays = [wait - (run.STALL_SECONDS if kind == "stall" else 0) for kind, each in waits.items() for wait in each]
    if delays:
        blocks.append(
            f"From fault to error, less a stall's {run.STALL_SECONDS} s time-out: "
            f"{statistics.median(delays):.1f} s at the median, {max(delays):.1f} s at most."
        )
    return "\n\n".join([*blocks, f"It took {seconds / 60:.1f} minutes."])


if __name__ == "__main__":
    sys.exit(main())
