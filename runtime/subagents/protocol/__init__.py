"""The messages that the actors exchange. Pure data."""
