"""Chat services as places for announces and threads."""
