"""The store: what can be written and read, and the one thread that does it."""
