"""Checks on the arguments that users pass.

Each returns the value as a plain Python one, or raises a ValueError that names the argument, its value and the limit.
NumPy's and JAX's scalars count as what they hold. True and False are not numbers.
"""

import contextlib
import reprlib
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

INT_MAX = 2**31 - 1
"""Sizes, positions and token ids are int32 on the device."""
SEED_MAX = 2**64 - 1


class PromptTooLong(ValueError):
    """It has more tokens than the engine takes. OpenAI's clients look for this error, and then shorten their chats."""


def checked_int(name: str, value: Any, low: int, high: float = INT_MAX) -> int:
    plain = _plain(value)
    if isinstance(plain, bool) or not isinstance(plain, int) or not low <= plain <= high:
        raise invalid(name, value, f"an integer from {low} to {high}")
    return int(plain)


def checked_float(name: str, value: Any, low: float, high: float | None = None, *, above: bool = False) -> float:
    """A finite number from `low` to `high`. With `above`, `low` itself is refused."""
    plain = _plain(value)
    is_number = isinstance(plain, Real) and not isinstance(plain, bool)
    most = sys.float_info.max if high is None else high
    if not (is_number and low <= plain <= most) or (above and plain == low):
        if high is None:
            raise invalid(name, value, f"a finite number {'above' if above else 'of at least'} {low:g}")
        limits = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise invalid(name, value, f"a number {limits}")
    return float(plain)


def checked_bool(name: str, value: Any) -> bool:
    plain = _plain(value)
    if not isinstance(plain, bool):
        raise invalid(name, value, "True or False")
    return plain


def checked_choice[T: str](name: str, value: Any, options: Collection[T]) -> T:
    """One of a few names."""
    for option in options:
        if isinstance(value, str) and value == option:
            return option
    raise invalid(name, value, f"one of {', '.join(options)}")


def checked_items(name: str, value: Any, kind: str) -> tuple[Any, ...]:
    """The items of a list, a tuple, an array or the like. `kind` says what they are, as in "token ids"."""
    plain = _plain(value)
    if isinstance(plain, str | bytes | Mapping) or not isinstance(plain, Iterable):
        raise invalid(name, value, f"a list of {kind}")
    return tuple(plain)


def invalid(name: str, value: Any, rule: str) -> ValueError:
    """The error for any other rule, in the same words."""
    return ValueError(f"{name} is {reprlib.repr(value)}; it must be {rule}")


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Says what a `ValueError` from inside is about."""
    try:
        yield
    except ValueError as error:
        kind = PromptTooLong if isinstance(error, PromptTooLong) else ValueError
        raise kind(f"{name}: {error}") from None


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def first_few(items: list[str]) -> str:
    return "; ".join(items[:8]) + (f"; and {len(items) - 8} more" if len(items) > 8 else "")
