"""Runs one checkpoint through Transformers' PyTorch model and through this one, and says where they part."""

from msa_jax.parity.comparison import compare
from msa_jax.parity.report import Report

__all__ = ["Report", "compare"]
