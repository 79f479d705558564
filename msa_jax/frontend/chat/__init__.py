"""Chats: messages to token ids, and a model's text to its reasoning, answer and tool calls."""
