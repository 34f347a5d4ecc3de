"""The HTTP server, with OpenAI's and Anthropic's APIs, health and metrics. Its routes are in routes.py."""
