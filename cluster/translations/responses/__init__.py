"""/v1/responses, without stored state: what Codex speaks."""
