"""Composes the services in one process, for `tu up`, `tu serve` and the cluster commands."""
