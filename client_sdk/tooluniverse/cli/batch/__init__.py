"""`tu batch`: calls a tool for each row of a file."""
