"""Compiles a caller's grammar in a child process first, under limits on time and memory.

llguidance's own limits leave gaps: thirty short patterns under `allOf` keep it busy for many seconds, and no rule on a
schema's shape catches all such cases. It cannot be interrupted, but a process can be. The child is this file, run as a
script: it reads a grammar from each line, and writes an empty line for each one that it survives.
"""

import collections
import json
import os
import resource
import signal
import subprocess
import sys
import weakref

import llguidance

MAX_SECONDS = 0.5
"""Of processor time, so that a busy machine refuses no more than an idle one."""
MAX_BYTES = 2**29
_LIMITS = llguidance.LLParserLimits(
    # Room for the widest schema that `width.py` lets through.
    max_items_in_row=6000,
    step_max_items=200_000,
    # By default, a pattern that limits the words, such as (\S+\s*){1,200}, fails in the first sentence.
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)


def new_matcher(tokens: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(tokens, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # Shows a grammar that nothing matches.
    return matcher


class Trials:
    """Keeps its children for further grammars, one for each thread that asks at the same time."""

    def __init__(self) -> None:
        self._idle: collections.deque[_Child] = collections.deque()

    def check(self, grammar: str) -> None:
        """Raises a ValueError if `grammar` is past the limits. One that is merely unsound passes."""
        try:
            child = self._idle.pop()
        except IndexError:
            child = _Child()
        if child.process.poll() is not None:  # It was ended from outside while it was idle.
            child = _Child()
        if not child.survives(grammar):
            limits = f"{MAX_SECONDS} s of processor time or {MAX_BYTES >> 20} MiB"
            raise ValueError(f"the grammar is too complex: compiling it takes more than {limits}")
        self._idle.append(child)


class _Child:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent.
        )
        weakref.finalize(self, _end, self.process)
        if not self.survives(""):
            raise RuntimeError(f"the process that tries out grammars did not start: {sys.executable} {__file__}")

    def survives(self, grammar: str) -> bool:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(grammar).encode() + b"\n")
        self.process.stdin.flush()
        return bool(self.process.stdout.readline())


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def _serve() -> None:
    tokens = llguidance.LLTokenizer("byte")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # Its signal ends the process.
        new_matcher(tokens, json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(flush=True)


if __name__ == "__main__":
    _serve()
