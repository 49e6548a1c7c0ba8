"""Tools: `@tool`, the built-in ones, the sandbox and MCP servers."""
