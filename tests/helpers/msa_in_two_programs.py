"""The `msa` command, kept to its largest prompt bucket and its largest decode bucket, which deals out the selection.

It is for tests that start many processes, each of which compiles for itself.
"""

from msa_jax.cli import main
from msa_jax.engine.host.buckets import Sizes


def largest(sizes, ladder=Sizes.buckets):
    return [max(bucket for bucket in ladder(sizes) if not bucket.chunk), ladder(sizes)[-1]]


if __name__ == "__main__":
    Sizes.buckets = largest
    Sizes._spared = lambda sizes, contexts: sizes.least_spared
    main()
