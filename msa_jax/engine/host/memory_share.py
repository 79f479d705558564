"""The share of each GPU's memory that JAX is given."""

import os

_SETTINGS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
"""The present name, and the earlier one. JAX refuses to start if both are set."""
_SHARE = 0.92
"""JAX's own 75% does not hold M3 on four cards. The rest is left for compiled code and for NCCL."""
JAX_SHARE = 0.75
"""What JAX takes at its start, if no share is set."""


def share_is_set() -> bool:
    return any(map(os.environ.get, _SETTINGS))


def claim_memory() -> None:
    """Sets the `msa` command's share, unless the user has. It must run before JAX first looks for devices."""
    if not share_is_set():
        os.environ[_SETTINGS[0]] = str(_SHARE)


def memory_share() -> float:
    for name in _SETTINGS:
        if value := os.environ.get(name):
            try:
                return float(value)
            except ValueError:
                raise ValueError(f"${name} is {value!r}; it must be a number, such as 0.9") from None
    return _SHARE
