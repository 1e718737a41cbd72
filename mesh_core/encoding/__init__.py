"""JSON encoding and decoding, within the size and depth limits."""
