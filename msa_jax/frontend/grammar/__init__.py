"""Structured output: llguidance says which tokens may come next, from the end of the reasoning on."""
