"""Converts an OpenAPI document to REST tool configs."""
