"""From a prompt to a request, and from a request's tokens to a completion. Start at `requests`."""
