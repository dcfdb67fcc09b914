"""A short seeded sample of the chaos run, and proof on real pods that its judge can fail."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

from benchmarks.chaos import defects, run, schedule, workload


def test_seeded_faults_change_nothing_and_a_planted_defect_is_caught(cluster, tmp_path):
    twins = workload.Twins(tmp_path / "twins")
    sample = list(itertools.islice(schedule.scenarios(random.Random(1)), 2))
    (defect,) = (each for each in defects.DEFECTS if each.name == "Random generators are not restored")

    with ThreadPoolExecutor() as threads:
        planted = threads.submit(run.perform, cluster, twins, tmp_path, defect.scenario, defect)
        results = list(threads.map(lambda scenario: run.perform(cluster, twins, tmp_path, scenario), sample))

    assert [result.findings for result in results] == [[], []]
    assert all(result.blows for result in results)
    assert results[0].steps_compared > 0
    assert defect.finding in dict(planted.result().findings)
