"""The child actor. All that it knows of the supervisor is the messages in `core.link`."""
