"""The SQLite store: its format, its atomic moves, its queries and its one thread."""
