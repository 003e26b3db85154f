def test_the_benchmark_runs_both_builds(stack, tmp_path):
    chart = tmp_path / "chart.svg"
    bench = stack.run("python", "-m", "benchmarks", "--quick", "throughput", "--chart", chart)
    assert bench.wait(220) == 0
    assert "throughput, to the baseline's: " in bench.log
    assert "10 endpoints" in chart.read_text()
