"""What `msa generate` does when it is given no prompt: `tiny-m3` finds a fact in a long text."""

import dataclasses
import time

import numpy as np

import pallas_kernels as pk
from msa_jax.engine.host.params import SamplingParams
from msa_jax.frontend.completion import Completion
from msa_jax.llm import LLM
from msa_jax.research import recall_prompt

PROMPT_TOKENS = 8192


def run_demo(llm: LLM, params: SamplingParams) -> None:
    """Hides a fact, asks for it, and prints what happens. `params.seed` picks the text."""
    if llm.max_len <= PROMPT_TOKENS:
        raise ValueError(
            f"--max-len and --num-pages allow {llm.max_len} tokens, and the demonstration needs over {PROMPT_TOKENS}; "
            "raise them, or give --prompt"
        )
    prompt, code = recall_prompt(PROMPT_TOKENS, params.seed or 0)
    start = prompt.rindex("The code", 0, prompt.index(code))
    _show("Hidden", f'"{prompt[start : prompt.index(".", start) + 1]}" at token {start:,} of {len(prompt):,}')
    _show("Question", f'"{prompt.rpartition(". ")[2]}"')

    params = dataclasses.replace(params, stop=(*params.stop, "."))
    with pk.explain() as kernels:
        (completion,) = llm.generate(prompt, params, capture=True)
    _show("Answer", f"{completion.text!r}, which is {'right' if completion.text == code else 'wrong'}")
    read, visible = _blocks_read(completion, llm.model.config.block_size)
    _show("Blocks read", f"{read / visible:.0%}: {read:.0f} of {visible:.0f} for each token of the answer")
    _show("Back end", ", ".join(sorted({kernel.backend for kernel in kernels})))

    # The first run compiles, so a second one is timed. One that captures takes nothing from the prefix cache.
    started = time.perf_counter()
    (first, count), *later = [(time.perf_counter(), len(p.token_ids)) for p in llm.stream(prompt, params, capture=True)]
    speed = f"{len(prompt) / (first - started):,.0f} tokens/s reading"
    if later:
        speed += f", {(len(completion.token_ids) - count) / (later[-1][0] - first):,.0f} tokens/s writing"
    _show("Speed", speed)


def _blocks_read(completion: Completion, block_size: int) -> tuple[float, float]:
    """How many blocks a sparse layer reads for a token of the answer, and how many there are, both on average."""
    assert completion.choices is not None
    first = completion.prompt_tokens - 1
    blocks = np.stack([layer.blocks[first:] for layer in completion.choices if layer.blocks is not None])
    positions = first + np.arange(blocks.shape[1])
    return (blocks >= 0).sum(axis=-1).mean(), (positions // block_size + 1).mean()


def _show(label: str, text: str) -> None:
    print(f"{label + ':':<13}{text}", flush=True)
