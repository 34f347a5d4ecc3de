"""OpenAI's requests and replies as plain data, for the HTTP server and for batch files alike."""
