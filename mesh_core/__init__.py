"""Code shared by all mesh services: specs, outcomes and the two service protocols."""

__version__ = "0.1.0"
