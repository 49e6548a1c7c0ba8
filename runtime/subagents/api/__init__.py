"""The public face of the supervisor: handles that turn calls into messages."""
