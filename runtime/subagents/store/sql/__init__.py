"""The operations and the reader, in SQL that both SQLite and PostgreSQL run."""
