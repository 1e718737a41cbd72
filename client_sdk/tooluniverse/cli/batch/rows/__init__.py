"""Reads the input of `tu batch`: one row of arguments per call, from JSON Lines or CSV."""

from tooluniverse.cli.batch.rows.row import Row
from tooluniverse.cli.batch.rows.source import RowSource, read_rows

__all__ = ["Row", "RowSource", "read_rows"]
