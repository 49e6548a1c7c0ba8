"""The kinds of child. A worker runs one driver for each attempt."""
