"""How models write reasoning and tool calls, and reading them back from a reply."""
