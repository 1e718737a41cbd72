"""Benchmarks the mesh against its peers. Run with `make bench`; see docs/performance.md."""
