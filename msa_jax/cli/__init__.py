"""The `msa` command. Each subcommand imports JAX only once it runs, so that `--help` is quick."""

import os
import sys
from typing import NoReturn

import typer

from msa_jax.cli.bench import bench
from msa_jax.cli.convert import convert
from msa_jax.cli.generate import generate
from msa_jax.cli.parity import parity
from msa_jax.cli.plan import plan
from msa_jax.cli.score import score
from msa_jax.cli.serve import serve
from msa_jax.cli.sparsify import sparsify
from msa_jax.cli.tune import tune
from msa_jax.engine.host.memory_share import claim_memory

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (generate, serve, score, parity, convert, plan, bench, tune, sparsify):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _overview(context: typer.Context) -> None:
    """Run MiniMax-M3 and its sparse attention (MSA) in JAX."""
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
    elif context.invoked_subcommand == "parity":  # PyTorch runs first, and needs the GPU's memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    else:
        claim_memory()


def main() -> None:
    """A user's mistake gets one line and status 2. A traceback is a fault in this program."""
    # Transformers otherwise warns that PyTorch is missing, which only `msa parity` needs.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        sys.exit(app(prog_name="msa", standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except typer.TyperException as error:
        _fail(error.format_message())
    except (ValueError, OSError) as error:
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    print("msa:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(2)
