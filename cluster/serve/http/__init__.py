"""The HTTP server, with OpenAI's API, health and metrics. Its routes are in routes.py."""
