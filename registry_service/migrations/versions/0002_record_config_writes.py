"""Record when the config was written."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# Earlier writes have no timestamp. They sort after a new database's config and before any real
# timestamp, so that a restored backup is never treated as the newer store.
_TIMESTAMP_OFFSET = 1_000_000_000


def upgrade() -> None:
    # This table remains if a 0001 backup was restored over a newer database.
    op.drop_table("registry_config_writes", if_exists=True)
    op.create_table(
        "registry_config_writes",
        sa.Column("revision", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("timestamp", sa.BigInteger, nullable=False),
    )
    op.execute(
        f"""
        INSERT INTO registry_config_writes
        SELECT revision, revision + {_TIMESTAMP_OFFSET} FROM registry_objects
        WHERE kind NOT IN ('manifest', 'lease')
            AND NOT (kind = 'key' AND name IN ('admin', 'service'))
        ORDER BY revision DESC LIMIT 1
        """
    )
