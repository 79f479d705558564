"""How alike the selections of neighbouring tokens are in a trained model, and which prefill kernel would take them.

python -m benchmarks.overlap                                      tiny-m3, on a recall prompt
python -m benchmarks.overlap FOLDER --text FILE --length 2048     any sparse model, such as `msa sparsify` writes

It looks at the second half of the prompt, as if a group had 16 heads. A CPU is enough.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from msa_jax.research import score_by_layers
from msa_jax.research.prompts import recall_prompt
from msa_jax.weights import load_tokenizer
from pallas_kernels.attention import flash_mgpu, policy, prefill_mgpu, steps_mgpu, unions_mgpu


def distinct(blocks: np.ndarray, tokens: int) -> np.ndarray:
    """`[T, G, top_k]` -> `[T / tokens, G]`: how many blocks each run of tokens chose between them."""
    runs = blocks.reshape(-1, tokens, *blocks.shape[1:]).swapaxes(1, 2)
    ids = np.sort(runs.reshape(*runs.shape[:2], -1))
    return (np.diff(ids, prepend=-1) > 0).sum(axis=-1)


def figures(blocks: np.ndarray) -> dict:
    """For one layer."""
    size = flash_mgpu.CONSUMERS * steps_mgpu.TOKENS
    blocks = blocks[-(len(blocks) // 2 // size * size) :]
    by_part = distinct(blocks, steps_mgpu.TOKENS)
    visits = by_part.reshape(-1, flash_mgpu.CONSUMERS, blocks.shape[1]).sum(axis=1)
    costs = unions_mgpu.PAGE_COST * distinct(blocks, size) + visits
    costs = costs / (policy.SORTING_COST[steps_mgpu.HEADS] * size * blocks.shape[2])
    return {
        "blocks_of_4_tokens": round(float(by_part.mean()), 1),
        "cost_over_sorting": round(float(costs.mean()), 2),
        "share_sorted": round(float(prefill_mgpu.left_to_sorting(costs, np.ones_like(costs)).mean()), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="tiny-m3")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--length", type=int, default=16384)
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8") if options.text else recall_prompt(options.length, 0)[0]
    tokens = load_tokenizer(options.model).encode(text)[: options.length]
    (scored,) = score_by_layers(options.model, [tokens], capture=True)
    for layer, choices in enumerate(scored.choices):
        if choices.blocks is not None:
            print(json.dumps({"layer": layer} | figures(np.asarray(choices.blocks))))


if __name__ == "__main__":
    main()
