"""Tokenising prompts and chats, and turning output tokens into text."""
