"""Resolves a JSON Schema to a graph, and converts text to the types that it declares."""
