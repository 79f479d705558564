"""Times M3's vision tower, projector and merger in BF16 beside Transformers', on the same random weights.

    python -m benchmarks.vision 672x672 420x280

Each time is the median of calls that are waited for, with the inputs already on the device. `with_host_ms` also cuts
the image into patches, and copies them to the device and the vectors back. An error is the norm of a difference,
relative to that of the float32 result. Before 5.27 Transformers has another RoPE, and its results do not compare.
"""

import argparse
import copy
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as modeling

from msa_jax.config import ModelConfig
from msa_jax.config.vision import VisionConfig
from msa_jax.vision.encoder import encode, run_tower, tower_inputs
from msa_jax.vision.tower import VisionTower
from msa_jax.weights.hugging_face.vision_names import spellings
from msa_jax.weights.parameters import fill, parameters

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Theirs(torch.nn.Module):
    def __init__(self, num_layers: int) -> None:
        super().__init__()
        config = transformers.MiniMaxM3VLConfig(vision_config={"num_hidden_layers": num_layers})
        self.vision_tower = modeling.MiniMaxM3VLVisionModel._from_config(config.vision_config)
        self.multi_modal_projector = modeling.MiniMaxM3VLMultiModalProjector(config)

    def forward(self, pixel_values: torch.Tensor, image_grid_thw: torch.Tensor) -> torch.Tensor:
        return self.multi_modal_projector(self.vision_tower(pixel_values, image_grid_thw).last_hidden_state[0])


def with_their_weights(theirs: Theirs, config: VisionConfig, dtype: str) -> VisionTower:
    tower = nnx.eval_shape(lambda: VisionTower(config, ModelConfig().hidden_size, dtype=dtype, rngs=nnx.Rngs(0)))
    tensors = theirs.state_dict()
    arrays = {}
    for name, like in parameters(tower).items():
        pieces = torch.stack([tensors[piece] for piece in spellings(name, like.shape)[-1]])
        arrays[name] = jnp.from_dlpack(pieces.reshape(like.shape).to(getattr(torch, like.dtype.name)))
    fill(tower, arrays)
    return tower


def milliseconds(call: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        jax.block_until_ready(call())
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return round(1e3 * statistics.median(times[2:]), 2)


def error(vectors: Any, exact: np.ndarray) -> float:
    vectors = vectors.float().cpu().numpy() if torch.is_tensor(vectors) else vectors.astype(np.float32)
    return float(f"{np.linalg.norm(vectors - exact) / np.linalg.norm(exact):.2g}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="+", help="WIDTHxHEIGHT, in multiples of 28")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    config = VisionConfig(num_layers=options.layers)
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    with torch.device(DEVICE):
        theirs_exact = Theirs(options.layers).eval()
    theirs = copy.deepcopy(theirs_exact).bfloat16()
    theirs.vision_tower.rotary_emb = theirs_exact.vision_tower.rotary_emb  # It stays in float32 when it is loaded.
    ours, ours_exact = (with_their_weights(theirs_exact, config, dtype) for dtype in ("bfloat16", "float32"))
    print(f"torch {torch.__version__}, Transformers {transformers.__version__}, JAX {jax.__version__}", flush=True)

    def measure(width: int, height: int) -> dict[str, Any]:
        pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        inputs = jax.device_put(tower_inputs(pixels, config))
        their_inputs = transformers.MiniMaxM3VLImageProcessor()(pixels, return_tensors="pt").to(DEVICE)
        exact, their_exact = encode(ours_exact, pixels), theirs_exact(**their_inputs).cpu().numpy()
        return {
            "tokens": len(exact),
            "ours_ms": milliseconds(lambda: run_tower(ours, *inputs), options.repeats),
            "with_host_ms": milliseconds(lambda: encode(ours, pixels), options.repeats),
            "theirs_ms": milliseconds(lambda: theirs(**their_inputs), options.repeats),
            "ours_error": error(encode(ours, pixels), exact),
            "theirs_error": error(theirs(**their_inputs), their_exact),
            "error_between_float32s": error(exact, their_exact),
        }

    for size in options.sizes:
        print(size, json.dumps(measure(*map(int, size.split("x")))), flush=True)


if __name__ == "__main__":
    main()
