"""OpenAI's Responses API and Anthropic's Messages API, each as a translation of a chat completion. No I/O."""
