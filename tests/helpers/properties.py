"""Hypothesis's settings for a test that gives the same verdict on a busy machine."""

import os

from hypothesis import HealthCheck, settings


def seeded(examples):
    """Set EXAMPLES for a longer search."""
    return settings(
        max_examples=int(os.environ.get("EXAMPLES", examples)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
