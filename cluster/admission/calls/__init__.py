"""Grammars that hold a reply's tool calls to their schemas, in the notation of the model."""
