"""The values that every service exchanges: calls, outcomes, principals and specs."""
