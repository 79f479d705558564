"""Turns any checkpoint into this project's own format, tokenizer included."""

from pathlib import Path

from msa_jax.model import Transformer
from msa_jax.weights.load import load_model, stored_dtype
from msa_jax.weights.saved import check_destination, save_model, write_atomically
from msa_jax.weights.sources import Source, resolve
from msa_jax.weights.tokenizer import TOKENIZER_FILES


def convert(source: Source, folder: Source, dtype: str | None = None, num_layers: int | None = None) -> Transformer:
    """Saves `source` in `folder` and returns the model. `dtype` defaults to the checkpoint's own."""
    destination = check_destination(folder)
    tokenizer = _tokenizer_files(resolve(source, TOKENIZER_FILES))
    present = _tokenizer_files(destination)
    # Tokenizer and weights cannot be swapped in one rename, and a kill between the two must not leave a mismatch.
    if not present.items() <= tokenizer.items():
        raise ValueError(f"folder='{folder}' holds another model's tokenizer; choose another folder, or empty it first")
    model = load_model(source, dtype=dtype or stored_dtype(source, num_layers), num_layers=num_layers)
    destination.mkdir(parents=True, exist_ok=True)
    for name, content in tokenizer.items():
        write_atomically(destination / name, content)
    save_model(model, destination)
    return model


def _tokenizer_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).exists()}
