"""Benchmarks the mesh and its peers against upstreams that fail, stall, throttle and crash."""
