"""HTTP handling shared by all routes: authorization, size limits and error responses."""
