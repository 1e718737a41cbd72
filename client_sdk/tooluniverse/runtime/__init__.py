"""Routes calls to the in-process invoker or to a running mesh."""
