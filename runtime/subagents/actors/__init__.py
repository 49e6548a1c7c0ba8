"""The actors: one supervisor, and one child for each live run."""
