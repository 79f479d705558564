"""`research.sparsify`: gives a dense model an indexer in every layer. Start at `conversion`."""
