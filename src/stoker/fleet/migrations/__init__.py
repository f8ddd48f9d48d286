"""Alembic's scripts, which `database.open_database` runs."""
