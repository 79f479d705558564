"""`msa parity`."""

from pathlib import Path
from typing import Annotated

import typer


def parity(
    model: Annotated[str, typer.Argument(help="A Hugging Face checkpoint: a folder, a Hub id or tiny-m3.")],
    tokens: Annotated[int | None, typer.Option(help="How many random tokens to run.", show_default="4096")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Run this UTF-8 text instead, up to --tokens.")] = None,
    dtype: Annotated[str, typer.Option(help="float32 or bfloat16, on both sides.")] = "float32",
    backend: Annotated[str, typer.Option(help="auto, reference, mosaic, triton or interpret.")] = "auto",
    num_layers: Annotated[int | None, typer.Option(help="Compare only the first N layers.", metavar="N")] = None,
    seed: Annotated[int, typer.Option(help="The seed of the random tokens.")] = 0,
    json: Annotated[Path | None, typer.Option(help="Also write the report to this file.")] = None,
) -> None:
    """Compare with Transformers' PyTorch model, layer by layer. Exits with 1 on a fault."""
    from msa_jax.parity import compare

    if json is not None and (json.is_dir() or not json.parent.is_dir()):
        raise ValueError(f"--json {json} must name a file in a folder that exists")
    if tokens is not None and tokens < 1:
        raise ValueError(f"--tokens {tokens} must be at least 1")
    prompt = tokens if prompt_file is None else _encode(prompt_file, model)[:tokens]
    report = compare(model, prompt, dtype=dtype, backend=backend, num_layers=num_layers, seed=seed)  # type: ignore[arg-type]
    typer.echo(report)
    if json is not None:
        json.write_text(report.to_json() + "\n", encoding="utf-8")
    if not report.passed:
        raise typer.Exit(1)


def _encode(path: Path, model: str) -> list[int]:
    from msa_jax.weights import load_tokenizer

    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"--prompt-file {path} cannot be read as UTF-8 text: {error}") from error
    tokenizer = load_tokenizer(model)
    if tokenizer is None:
        raise ValueError(f"--prompt-file needs a tokenizer, and {model} has none")
    return tokenizer.encode(text)
