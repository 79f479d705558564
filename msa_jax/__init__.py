"""MiniMax-M3 and its sparse attention in JAX."""
