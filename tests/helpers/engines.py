"""A small model and engine for tests. Blocks of 8 with 3 selected make selection matter from 25 tokens on.

Engines of equal sizes share their compiled steps, so tests keep to the defaults of `small_llm` where they can.
"""

import dataclasses
import functools

import jax
import numpy as np
from flax import nnx

from msa_jax import LLM, ModelConfig, Transformer
from msa_jax.weights import load_tokenizer

MAX_LEN = 160
CONFIG = ModelConfig(
    sparse_layers=(False, True),
    moe_layers=(False, True),
    vocab_size=len(load_tokenizer("tiny-m3")),
    hidden_size=32,
    num_heads=4,
    num_kv_heads=2,
    head_dim=16,
    rotary_dim=8,
    index_dim=16,
    block_size=8,
    top_k=3,
    dense_width=32,
    expert_width=16,
    shared_width=16,
    num_experts=4,
    experts_per_token=2,
)


def randomized(build, seed=0):
    """The module that `build(rngs)` makes, with weights under which attention is sharp and no two norms are alike."""
    module, rng = nnx.eval_shape(lambda: build(nnx.Rngs(0))), np.random.default_rng(seed)
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param):
            like = node.get_value()
            gain = 2.0 if {"out", "head"} & set(path) else 1.0
            scale = 0.3 if like.ndim == 1 else 1.0 if "embed" in path else gain * like.shape[-1] ** -0.5
            node.set_value(jax.device_put(rng.normal(0, scale, like.shape).astype(like.dtype)))
    return module


@functools.cache
def small_model():
    return randomized(lambda rngs: Transformer(CONFIG, rngs=rngs))


@functools.cache
def tokenizer():
    return load_tokenizer("tiny-m3")


def small_llm(model=None, **changes):
    """Its 24 pages hold one request of `MAX_LEN` tokens, and so are too few for a full batch."""
    options = {"max_len": MAX_LEN, "num_pages": 24, "max_batch": 4, "chunk_size": 40, "decode_steps": 3}
    return LLM(model or small_model(), **options | {"tokenizer": tokenizer()} | changes)


def fewer_programs(llm, greedy_twins=True):
    """Keeps only the largest decode bucket and the largest prompt bucket, since each program takes seconds to compile.

    A lone request then runs among padding. A test that mixes greedy requests with others can also do without the twins.
    """
    scheduler = llm.engine.scheduler
    scheduler.buckets = [max(b for b in scheduler.buckets if not b.chunk), scheduler.buckets[-1]]
    if not greedy_twins:
        scheduler.sizes = dataclasses.replace(scheduler.sizes, greedy_batch=0)
    return llm


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


_whole_forward = nnx.jit(lambda model, tokens, lengths: jax.nn.log_softmax(model(tokens, lengths)))


def uncached_logprobs(tokens, model=None):
    """`[len(tokens), vocab]`, from one pass over the whole sequence, with no engine."""
    padded = np.pad(tokens, (0, MAX_LEN - len(tokens)))[None]
    return np.asarray(_whole_forward(model or small_model(), padded, np.array([len(tokens)])))[0, : len(tokens)]


def window(length, count, config=CONFIG):
    """Blocks `[length, groups, count]`: the token's own and those before it. Each further group reads one fewer."""
    back = np.arange(count)
    blocks = np.arange(length)[:, None, None] // config.block_size - back
    return np.where(back < np.maximum(count - np.arange(config.num_kv_heads), 1)[:, None], np.maximum(blocks, -1), -1)


def assert_same_choices(ours, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), ours, expected)


def assert_greedy(tokens, completion, count, model=None):
    rows = uncached_logprobs(tokens + completion.token_ids, model)[len(tokens) - 1 : -1]
    assert len(completion.token_ids) == count
    assert completion.token_ids == rows.argmax(axis=1).tolist()


def assert_all_returned(llm):
    assert llm.engine.load == (0, 0, llm.num_pages)


def preemptions(llm):
    return sum(rank.preemptions for rank in llm.engine.scheduler.ranks)
