"""OpenAI's requests and responses, as both the server and batch files use them."""
