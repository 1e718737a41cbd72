"""Derives an upstream's health from the outcomes of its calls and from its probes."""
