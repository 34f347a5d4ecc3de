"""OpenAI's HTTP routes, with health and metrics."""
