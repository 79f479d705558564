"""A small job."""

import json

from msa_jax import SamplingParams
from tests.helpers.engines import prompt

DEFAULTS = SamplingParams(max_tokens=3)
LINES = [
    {"prompt": "Grüße, 世界 \u2028 [bold]", "id": "a\u2028\x85"},
    {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9.0, "temperature": 1, "seed": None},
    {"token_ids": prompt(50), "n": 2, "temperature": 0.8, "seed": 0, "logprobs": 1, "metadata": {"gold": [1]}},
    {"token_ids": []},
    {"prompt": "last", "id": 0},
]


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


CLEAN = jsonl(LINES)
