import pytest

from benchmarks import report
from benchmarks.report import Run

pytestmark = pytest.mark.compat


def test_the_benchmark_runs_both_builds(stack):
    bench = stack.run("python", "-m", "benchmarks", "--quick", "throughput")
    assert bench.wait(220) == 0
    assert "throughput, to the baseline's: " in bench.log
    assert "bytes oplog" in bench.log


def test_another_commit_is_compared_by_medians():
    rates = {"checkout": (900, 3000, 1200), "abc1234": (700, 600, 100)}
    runs = [Run("1 endpoint", b, {"per_second": n}) for b, some in rates.items() for n in some]

    assert "abc1234 600 (100 to 700)" in report.summary(runs)
    assert "ours is 2.00x" in report.summary(runs)
