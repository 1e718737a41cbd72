"""Learns rate limits from rejections and quota headers. The stage is in `learned_rate_limit`."""
