"""Runs the tower on one image at a time, padded to one of a few sizes."""

import math

import jax
import numpy as np

import pallas_kernels as pk
from msa_jax.config.vision import VisionConfig
from msa_jax.vision.tower import VisionTower

# Products go to cuBLAS, as in the engine's step: a search for Triton tilings would take most of the compilation.
run_tower = jax.jit(
    VisionTower.__call__, static_argnames="backend", compiler_options={"xla_gpu_enable_triton_gemm": False}
)


def buckets(config: VisionConfig) -> list[int]:
    """The sizes for which the tower is compiled, in tokens: 72, 144, 288 and 576 in M3."""
    most = math.ceil(config.max_pixels / config.token_side**2)
    return sorted({math.ceil(most / share) for share in (8, 4, 2, 1)})


def tower_inputs(pixels: np.ndarray, config: VisionConfig) -> tuple[np.ndarray, np.ndarray, np.int32]:
    """The arguments of `VisionTower` for uint8 `[height, width, 3]`, in the smallest bucket that holds them."""
    side, merge = config.patch_size, config.merge_size
    rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
    count, sizes = rows * columns // merge**2, buckets(config)
    # Rounding can take a narrow image past `max_pixels`, if that is set very low.
    bucket = next((size for size in sizes if size >= count), math.ceil(count / sizes[-1]) * sizes[-1])

    def by_token(grid: np.ndarray) -> np.ndarray:
        """From `[rows, columns, ...]` to `[bucket, merge², ...]`."""
        each = grid.shape[2:]
        squares = grid.reshape(rows // merge, merge, columns // merge, merge, *each).swapaxes(1, 2)
        padded = np.zeros((bucket, merge**2, *each), grid.dtype)
        padded[:count] = squares.reshape(count, merge**2, *each)
        return padded

    patches = pixels.reshape(rows, side, columns, side, 3).transpose(0, 2, 4, 1, 3)
    places = np.indices((rows, columns), np.int32).transpose(1, 2, 0)
    return by_token(patches), by_token(places), np.int32(count)


def encode(tower: VisionTower, pixels: np.ndarray) -> np.ndarray:
    """The image's vectors, `[tokens, hidden]`, on the host."""
    patches, places, count = tower_inputs(pixels, tower.settings)
    # On a mesh every device has the whole tower, so each process runs it on its first, and waits for no other.
    local = jax.tree.map(lambda x: x.addressable_data(0), tower)
    return np.asarray(run_tower(local, patches, places, count, backend=pk.Options.of("auto")))[:count]


def warm_tower(tower: VisionTower) -> None:
    side = tower.settings.token_side
    for size in buckets(tower.settings):
        encode(tower, np.zeros((side, size * side, 3), np.uint8))
