import pytest

from benchmarks import report
from benchmarks.report import Run

pytestmark = pytest.mark.compat


def test_the_benchmark_runs_both_builds(stack, tmp_path):
    chart = tmp_path / "chart.svg"
    bench = stack.run("python", "-m", "benchmarks", "--quick", "throughput", "--chart", chart)
    assert bench.wait(220) == 0
    assert "throughput, to the baseline's: " in bench.log
    assert "bytes oplog" in bench.log
    assert "10 endpoints" in chart.read_text()


def test_another_commit_is_compared_by_medians_and_stays_out_of_the_chart():
    rates = {"checkout": (900, 3000, 1200), "abc1234": (700, 600, 100)}
    runs = [Run("1 endpoint", b, {"per_second": n}) for b, some in rates.items() for n in some]

    assert "abc1234 600 (100 to 700)" in report.summary(runs)
    assert "ours is 2.00x" in report.summary(runs)
    assert ">1,200<" in report.chart(runs)
    assert ">600<" not in report.chart(runs)
