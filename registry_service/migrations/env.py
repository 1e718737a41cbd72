"""Alembic runs this for `schema.upgrade_schema`, whose caller holds the lock and transaction."""

from alembic import context

from registry_service.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
