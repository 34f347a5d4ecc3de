"""/v1/messages, in Anthropic's shapes: what Claude Code speaks."""
