"""`msa serve`: the engine behind OpenAI's HTTP interface. Start at `app`, then follow a request through `handler`."""
