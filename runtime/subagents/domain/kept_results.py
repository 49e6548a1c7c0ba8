"""How many cut results a session keeps whole. Past either limit, the oldest go."""

MOST_KEPT_RESULTS = 1000
MOST_KEPT_BYTES = 256 * 1024 * 1024
