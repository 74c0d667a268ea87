"""Alembic's entry point. `schema.run_migrations` supplies the connection and its transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
