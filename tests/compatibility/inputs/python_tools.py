"""Its source is part of the stored cache keys, so it must not change."""

import uuid

from tooluniverse import remote_tool


@remote_tool
def fold(sequence: str) -> dict:
    """Fold a sequence."""
    return {"sequence": sequence, "nonce": uuid.uuid4().hex}
