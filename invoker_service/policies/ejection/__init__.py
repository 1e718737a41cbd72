"""Takes traffic from a replica that fails far more often than its peers, until it recovers."""
