"""The tables. A change here needs a migration in `migrations/versions/`, and a new `VERSION`."""

import threading
import uuid
from pathlib import Path

import sqlalchemy as sa
lazy from alembic import command
lazy from alembic.config import Config

VERSION = "0002"
VERSION_TABLE = "registry_version"

metadata = sa.MetaData()

# PostgreSQL would otherwise sort names by locale, while SQLite sorts by bytes.
_NAME_TYPE = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

# One row. Writers are serialized, so revisions are committed in order.
head = sa.Table(
    "registry_head",
    metadata,
    sa.Column("store_id", sa.Text, primary_key=True),
    sa.Column("revision", sa.BigInteger, nullable=False),
    # Tombstones up to this revision are purged, so no watch can resume from before it.
    sa.Column("horizon", sa.BigInteger, nullable=False),
)

objects = sa.Table(
    "registry_objects",
    metadata,
    sa.Column("kind", _NAME_TYPE, primary_key=True),
    sa.Column("name", _NAME_TYPE, primary_key=True),
    sa.Column("revision", sa.BigInteger, nullable=False, index=True),
    # The upstream that a manifest, a lease or a publication is deleted with.
    sa.Column("upstream", _NAME_TYPE, index=True),
    # The number of tools that the object adds to the mesh.
    sa.Column("tools", sa.Integer, nullable=False),
    # SQLite detects corruption of its own structure, but not of a value.
    sa.Column("checksum", sa.BigInteger, nullable=False),
    # Null in a tombstone, which reports a deletion to watchers.
    sa.Column("spec", sa.LargeBinary),
)

# One row per admin write, from which a watcher detects a restored or replaced database.
config_writes = sa.Table(
    "registry_config_writes",
    metadata,
    sa.Column("revision", sa.BigInteger, primary_key=True, autoincrement=False),
    # Unix microseconds. Increases with `revision`.
    sa.Column("timestamp", sa.BigInteger, nullable=False),
)

# The same table that Alembic creates.
_version_table = sa.Table(
    VERSION_TABLE,
    metadata,
    sa.Column("version_num", sa.String(32)),
    sa.PrimaryKeyConstraint("version_num", name=f"{VERSION_TABLE}_pkc"),
)

# Alembic keeps the running migration in globals.
_migration_lock = threading.Lock()


def read_stored_version(connection: sa.Connection) -> str:
    """Returns "" for a new database. Avoids Alembic, which is slow to import."""
    return read_version_row(connection) if sa.inspect(connection).has_table(VERSION_TABLE) else ""


def read_version_row(connection: sa.Connection) -> str:
    """Fails if the table is missing."""
    return str(connection.scalar(sa.select(_version_table)) or "")


def create_tables(connection: sa.Connection) -> None:
    """Creates the same tables as the migrations, without loading Alembic into a server's memory."""
    metadata.create_all(connection, checkfirst=False)
    connection.execute(head.insert().values(store_id=uuid.uuid4().hex, revision=0, horizon=0))
    connection.execute(_version_table.insert().values(version_num=VERSION))


def upgrade_schema(connection: sa.Connection) -> None:
    """Migrates to `VERSION` inside the connection's transaction."""
    config = Config(attributes={"connection": connection})
    directory = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(directory).replace("%", "%%"))
    with _migration_lock:
        command.upgrade(config, VERSION)
