"""Opens SQLite files, with the durability settings that the registry and the invoker share."""

import sqlite3
from pathlib import Path
from urllib.parse import quote


def connect_sqlite(path: Path, lock_timeout: float, *, durable: bool = True) -> sqlite3.Connection:
    """Call `create_private_file` first: a file that SQLite created would be world-readable."""
    uri = f"file:{quote(bytes(path.absolute()))}?mode=rw"
    connection = sqlite3.connect(uri, uri=True, timeout=lock_timeout, check_same_thread=False)
    try:
        # With `synchronous = FULL`, a power failure just after a commit can roll it back.
        connection.execute(f"PRAGMA synchronous = {'EXTRA' if durable else 'OFF'}")
        connection.execute("PRAGMA fullfsync = ON")
    except sqlite3.Error:
        connection.close()
        raise
    return connection
