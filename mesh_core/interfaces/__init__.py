"""The invoker and registry protocols. Each has a local and a gRPC implementation."""
