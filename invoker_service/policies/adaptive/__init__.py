"""Learns an endpoint's concurrency limit from the latency and the failures of its attempts.

controller    Connects the limit to the endpoint's semaphore, and owns the timers.
limit         Turns attempts into measurements, and applies each kind of evidence.
search        Tries a higher or lower limit, and keeps it if latency justifies it.
rejections    Finds the concurrency above which the endpoint rejects requests.
history       Compares measurements.
measurement   Measures latency at one concurrency.
samples       Records attempts.
cooldown      Delays the reuse of a rejected call's permit.
"""
