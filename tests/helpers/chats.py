"""A small template and tokenizer in M3's format, and a random model that also knows one reply by heart."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
from flax import nnx
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from msa_jax import LLM, Transformer
from tests.helpers.engines import CONFIG, randomized

NS = "]<]minimax[>["
OPEN, CLOSE = "]~b]", "[e~["
THINK, END_THINK = "<mm:think>", "</mm:think>"
SPECIAL = [OPEN, CLOSE, "<filename>"]
ADDED = [NS, "<tool_call>", "</tool_call>", THINK, END_THINK]
IMAGE_TOKENS = ("]<]image[>[", "]<]start of image[>[", "]<]end of image[>[")

TEMPLATE = """
{%- set NS = "]<]minimax[>[" %}
{%- macro tagged(key, x) %}
  {{- NS ~ "<" ~ key ~ ">" }}
  {%- if x is mapping %}{% for k in x if x[k] is not none %}{{ tagged(k, x[k]) }}{% endfor %}
  {%- elif x is string %}{{ x }}
  {%- elif x is iterable %}{% for entry in x %}{{ tagged("item", entry) }}{% endfor %}
  {%- elif x is not none %}{{ x | tojson }}{% endif %}
  {{- NS ~ "</" ~ key ~ ">" }}
{%- endmacro %}
{%- macro shown(content) %}
  {%- if content is string %}{{ content }}
  {%- else %}{% for part in content %}{{ "]<]image[>[" if part.type == "image" else part.text }}{% endfor %}{% endif %}
{%- endmacro %}
{{- "]~b]developer\\n<mm:think></mm:think>" }}
{%- if messages[0].role in ["system", "developer"] %}{{ messages[0].content }}{% endif %}
{%- for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{{- "[e~[\\n" }}
{%- for m in messages %}
  {%- if m.role in ["user", "tool"] %}
    {{- "]~b]" ~ m.role ~ "\\n" ~ shown(m.content) ~ "[e~[\\n" }}
  {%- elif m.role == "assistant" %}
    {{- "]~b]ai\\n" }}
    {%- if m.reasoning_content %}{{ "<mm:think>" ~ m.reasoning_content }}{% endif %}
    {%- if "</mm:think>" not in m.content %}{{ "</mm:think>" }}{% endif %}
    {{- m.content }}
    {%- if m.tool_calls %}
      {{- NS ~ "<tool_call>\\n" }}
      {%- for call in m.tool_calls %}
        {{- NS ~ '<invoke name="' ~ call.function.name ~ '">' }}
        {%- for k, x in call.function.arguments | items if x is not none %}{{ tagged(k, x) }}{% endfor %}
        {{- NS ~ "</invoke>\\n" }}
      {%- endfor %}
      {{- NS ~ "</tool_call>" }}
    {%- endif %}
    {{- "[e~[\\n" }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- "]~b]ai\\n" ~ {"enabled": "<mm:think>", "disabled": "</mm:think>"}.get(thinking_mode, "") }}
{%- endif %}
"""


@functools.cache
def m3_tokenizer(words=()):
    """Bytes, M3's markers, and then each of `words` as one token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([AddedToken(text, normalized=False) for text in [*ADDED, *words]])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=CLOSE, chat_template=TEMPLATE)


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


WORDS = (
    "Let me look.",
    f'On it.{NS}<tool_call>\n{NS}<invoke name="read">',
    f"a<b\n{NS}</filename>{NS}<lines>{NS}<item>7{NS}</item>{NS}</lines>{NS}</invoke>\n{NS}</tool_call>",
)
SCRIPT = [THINK, WORDS[0], END_THINK, WORDS[1], NS, "<filename>", WORDS[2], CLOSE]
READ = tool("read", lines={"items": {"type": "integer"}})
ARGUMENTS = {"filename": "a<b\n", "lines": [7]}
THINKING = {"thinking_mode": "enabled"}
SIZES = {"max_len": 320, "num_pages": 60, "max_batch": 4, "chunk_size": 64}


@functools.cache
def scripted_model():
    """After a token of `SCRIPT` it writes the next, and after ">" it writes NS. Otherwise it is random.

    Each of these tokens has a channel of the residual stream to itself, which no layer writes to.
    """
    tokenizer = m3_tokenizer(WORDS)
    config = dataclasses.replace(CONFIG, vocab_size=len(tokenizer) + 5, eos_token_ids=(tokenizer.eos_token_id,))
    model = randomized(lambda rngs: Transformer(config, rngs=rngs))
    pairs = [tokenizer.convert_tokens_to_ids(list(pair)) for pair in [*itertools.pairwise(SCRIPT), (">", NS)]]
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param):
            weight = np.array(node.get_value())
            if {"out", "down"} & set(path):
                weight[..., : len(pairs), :] = 0
            if path[0] in ("embed", "head"):
                weight[:, : len(pairs)] = 0
                for channel, (token, following) in enumerate(pairs):
                    weight[token if path[0] == "embed" else following, channel] = 1000 if path[0] == "embed" else 10
            node.set_value(jax.device_put(weight))
    return model


def scripted_llm(**changes):
    return LLM(scripted_model(), tokenizer=m3_tokenizer(WORDS), **SIZES | changes)
