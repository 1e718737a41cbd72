"""One policy per module. Each is a `Stage` around the next; `pipeline` orders them."""
