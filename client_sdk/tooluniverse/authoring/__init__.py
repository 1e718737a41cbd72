"""Converts user classes and functions to tools that the invoker can run."""
