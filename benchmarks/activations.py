"""What `activation_dtype="float8_e4m3fn"` costs in accuracy, with weights in MXFP8. A CPU is enough.

python -m benchmarks.activations [TEXT_FILE]    # SmolLM2-135M-Instruct
python -m benchmarks.activations --full-width   # four random layers at M3's widths; it needs the `test` extra
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from benchmarks.smollm2 import MODEL
from msa_jax import load_model
from msa_jax.model.linear import Linear
from msa_jax.weights import load_tokenizer
from msa_jax.weights.folding import fold_weights
from msa_jax.weights.parameters import fill, parameters, specs
from pallas_kernels.cache import FP8, FP8_MAX
from pallas_kernels.products.folded import COLUMNS

SEQUENCES, LENGTH = 4, 512
FULL_WIDTH_TOKENS = 2560
"""More than the 2,048 that a token attends to, so the selection has a part."""


def differences(logits: jax.Array, changed: jax.Array) -> dict[str, float]:
    """The KL divergence from `logits` to `changed` in nats a token, and how often their likeliest tokens agree."""
    p, q = jax.nn.log_softmax(logits), jax.nn.log_softmax(changed)
    divergence, agreement = (jnp.exp(p) * (p - q)).sum(axis=-1), p.argmax(axis=-1) == q.argmax(axis=-1)
    return {"kl": round(float(divergence.mean()), 5), "top_token": round(float(agreement.mean()), 4)}


def padded(x: jax.Array) -> jax.Array:
    """SmolLM2 is 576 wide, and a product in FP8 needs a multiple of 128."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % COLUMNS)])


class PaddedLinear(Linear):
    def __call__(self, x: jax.Array, *arguments: Any, **options: Any) -> jax.Array:
        return super().__call__(padded(x), *arguments, **options)


def in_mxfp8(weight: jax.Array) -> pk.Quantized:
    groups = np.float32(weight).reshape(len(weight), -1, 32)
    exponents = np.ceil(np.log2(np.maximum(np.abs(groups).max(axis=-1), 1e-30) / FP8_MAX))
    codes = (groups / 2 ** exponents[..., None]).reshape(weight.shape).astype(FP8)
    return pk.Quantized(jnp.asarray(codes), jnp.asarray(exponents + 127, jnp.uint8))


def on_random_tokens(folder: Path, count: int, backend: pk.Backend) -> list[dict[str, float]]:
    """The `differences` as they come, and with the blocks and experts held to those of BF16 activations."""
    model = load_model(folder, "bfloat16", "float8_e4m3fn")
    tokens, lengths = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, count)), np.array([count])
    logits, choices = model.capture(tokens, lengths, backend=backend)
    fold_weights(model)
    return [differences(logits, model(tokens, lengths, forced=x, backend=backend)) for x in (None, choices)]


def full_width() -> None:
    from tests.helpers.checkpoints import FULL_WIDTH, write_m3
    from tests.helpers.mxfp8 import round_to_mxfp8

    with tempfile.TemporaryDirectory() as folder:
        plain = write_m3(Path(folder, "plain"), dtype="bfloat16", shard_size="2GB", **FULL_WIDTH)
        free, forced = on_random_tokens(round_to_mxfp8(plain, Path(folder, "mxfp8")), FULL_WIDTH_TOKENS, "auto")
    print(json.dumps({"change": "activations to FP8", **free}))
    print(json.dumps({"change": "the same, with the same blocks and experts", **forced}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, nargs="?", default=Path(__file__).parents[1] / "docs" / "chat.md")
    parser.add_argument("--full-width", action="store_true")
    arguments = parser.parse_args()
    if arguments.full_width:
        return full_width()
    ids = load_tokenizer(MODEL).encode(arguments.text.read_text(encoding="utf-8"))
    tokens, lengths = np.reshape(ids[: SEQUENCES * LENGTH], (SEQUENCES, LENGTH)), np.full(SEQUENCES, LENGTH)
    model = load_model(MODEL, "float32")
    plain = model(tokens, lengths)
    quantizable = {name for name, spec in specs(model).items() if spec.quantizable}
    fill(model, {name: in_mxfp8(padded(x)) if name in quantizable else x for name, x in parameters(model).items()})
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Linear) and isinstance(module.weight.get_value(), pk.Quantized):
            module.__class__ = PaddedLinear
    quantized = model(tokens, lengths)
    print(json.dumps({"change": "weights to MXFP8", **differences(plain, quantized)}))
    in_fp8 = fold_weights(model)(tokens, lengths)
    print(json.dumps({"change": "then activations to FP8", **differences(quantized, in_fp8)}))


if __name__ == "__main__":
    main()
