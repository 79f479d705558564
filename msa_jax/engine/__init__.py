"""Continuous batching over a paged cache. Start at `loop`, which joins the `host` half to the `device` half."""
