"""Secret references, and the detection and redaction of secret values."""
