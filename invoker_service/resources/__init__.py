"""Resolves a resource URI, a prompt name or an app's tool name to an upstream, per caller."""
