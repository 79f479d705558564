"""What runs an `LLM` for others: OpenAI's formats, batch jobs and the HTTP server."""
