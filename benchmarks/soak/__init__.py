"""Injects random faults into every backend of one `tu up`, for long enough to detect leaks."""
