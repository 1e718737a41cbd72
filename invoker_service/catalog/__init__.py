"""The upstreams and tools that the invoker can call, derived from the registry's configs."""
