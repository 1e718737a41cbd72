"""Create the store."""

import uuid

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    name_type = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    head_table = op.create_table(
        "registry_head",
        sa.Column("store_id", sa.Text, primary_key=True),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("horizon", sa.BigInteger, nullable=False),
    )
    op.bulk_insert(head_table, [{"store_id": uuid.uuid4().hex, "revision": 0, "horizon": 0}])
    op.create_table(
        "registry_objects",
        sa.Column("kind", name_type, primary_key=True),
        sa.Column("name", name_type, primary_key=True),
        sa.Column("revision", sa.BigInteger, nullable=False, index=True),
        sa.Column("upstream", name_type, index=True),
        sa.Column("tools", sa.Integer, nullable=False),
        sa.Column("checksum", sa.BigInteger, nullable=False),
        sa.Column("spec", sa.LargeBinary),
    )
