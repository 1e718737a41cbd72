"""Compares the default policy with tuned ones, on generated upstreams and a fake clock."""
