"""The config file: its schema, how it is read, and the settings that it resolves to."""
