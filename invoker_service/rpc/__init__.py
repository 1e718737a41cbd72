"""The invoker's gRPC service."""
