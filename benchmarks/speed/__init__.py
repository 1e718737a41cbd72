"""One module per table in docs/performance.md. Its `run_benchmark(testbed)` yields the rows."""
