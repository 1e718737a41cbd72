"""Calls that outlive their request: those that wait for input, and tasks."""
