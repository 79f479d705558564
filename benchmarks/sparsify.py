"""Sparsify SmolLM2-135M-Instruct on half of the Debian Administrator's Handbook, and test it on the other half.

python -m benchmarks.sparsify train FOLDER NAME [OPTIONS]  runs `msa sparsify` with these options, into FOLDER/NAME
python -m benchmarks.sparsify measure FOLDER VARIANT...    adds a line to FOLDER/results.jsonl for each document
python -m benchmarks.sparsify report FOLDER                prints the table

A variant is dense, ceiling, window, untrained, or a NAME. A CPU is enough. `train` and `measure` resume where they were
stopped. A folder holds the results of one --length, which is cut into 64 blocks.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks import handbook
from msa_jax import load_model
from msa_jax.cli import app
from msa_jax.model.selector import Selector
from msa_jax.research.layerwise import run_layer
from msa_jax.research.sparsifying import graft
from msa_jax.weights import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS = 64
TOP_K = 16
PARAGRAPHS_APART = 120
"""Between the starts of two documents. It is about what one of 8,192 tokens takes."""


def train(options, rest):
    name, *settings = rest
    text = options.folder / "first-half.txt"
    text.write_text("".join(handbook.halves(options.html)[0]), encoding="utf-8")
    sizes = [f"--length={options.length}", f"--block-size={options.length // BLOCKS}"]
    app(["sparsify", MODEL, str(options.folder / name), str(text), *sizes, *settings], standalone_mode=False)


def true_attention(seen):
    """The attention that each block would get from the group's heads."""
    logits = jnp.einsum("hd,bkd->hbk", seen.q, seen.k) / seen.q.shape[-1] ** 0.5
    return jax.nn.softmax(logits, axis=(1, 2), where=seen.visible).sum(axis=(0, 2))


def variant(name, dense, options):
    """Every sparse variant reads the first block and the query's own. The indexers run in FP8, as `LLM`'s do."""
    if name == "dense":
        return dense
    if name in ("ceiling", "window", "untrained"):
        config = graft.sparse_config(dense.config, init_blocks=1, block_size=options.length // BLOCKS)
        indexers = [graft.initial_indexer(layer.attention, config, options.length, seed=0) for layer in dense.layers]
        model = graft.with_indexers(dense, config, indexers)
    else:
        model = load_model(options.folder / name)
    local_blocks = TOP_K - 1 if name == "window" else None
    model = model.reconfigured(top_k=TOP_K, local_blocks=local_blocks, index_dtype="float8_e4m3fn")
    if name == "ceiling":
        # The rule ignores the layer's number. With one number for all, they share a compilation.
        for _, module in nnx.iter_modules(model):
            if hasattr(module, "selector"):
                module.selector = Selector(true_attention, layer=0)
    return model


@jax.jit
def predict(model, stream, targets):
    logits = model.logits(model.norm(stream))
    return jax.nn.logsumexp(logits, axis=-1) - logits[np.arange(len(targets)), targets], logits.argmax(-1) == targets


def scores(model, dense, document):
    """A passkey counts if each of its digits is the likeliest token, which is when greedy decoding would give it."""
    length = len(document.tokens)
    stream = model.embed(document.tokens)
    for layer in model.layers:
        stream, _ = run_layer(layer, stream)
    targets = np.roll(document.tokens, -1)
    parts = [predict(dense, stream[at : at + 256], targets[at : at + 256]) for at in range(0, length, 256)]
    loss, right = (np.roll(np.concatenate(part), 1) for part in zip(*parts, strict=True))
    counted = document.prose & (np.arange(length) > 0)
    return {
        "tokens": int(counted.sum()),
        "loss": float(loss[counted].mean()),
        "distances": [answer.start - at for answer, at in zip(document.answers, document.hidden_at, strict=True)],
        "found": [bool(right[answer].all()) for answer in document.answers],
    }


def results(folder):
    """By variant, and then by document."""
    path, table = folder / "results.jsonl", {}
    for row in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        table.setdefault(row["variant"], {})[row["document"]] = row
    return table


def measure(options, names):
    """Documents with passkeys come first, and then as many of plain prose."""
    dense, tokenizer, held_out = load_model(MODEL), load_tokenizer(MODEL), handbook.halves(options.html)[1]
    for name in names:
        model = variant(name, dense, options)
        for number in range(2 * options.documents):
            if number in results(options.folder).get(name, {}):
                continue
            passkeys = options.passkeys if number < options.documents else 0
            paragraphs = held_out[number * PARAGRAPHS_APART :]
            document = handbook.document(paragraphs, tokenizer, options.length, passkeys, seed=number)
            row = {"variant": name, "document": number} | scores(model, dense, document)
            with (options.folder / "results.jsonl").open("a") as file:
                print(json.dumps(row), file=file)
            print(name, number, f"loss {row['loss']:.4f}, {sum(row['found'])} of {passkeys} passkeys", flush=True)


def report(options, _):
    """Each variant is set against dense attention on the same documents. A far passkey is beyond the window."""
    table = results(options.folder)

    def perplexity(rows):
        return np.exp(np.average([row["loss"] for row in rows], weights=[row["tokens"] for row in rows]))

    def joined(rows, key):
        return np.concatenate([row[key] for row in rows])

    print("| Variant | Plain prose | Over dense | By document | Among passkeys | Found | Of dense's | Far ones |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, rows in table.items():
        if rows.keys() != table["dense"].keys():
            continue
        plain, dense_plain = ([row for row in side.values() if not row["found"]] for side in (rows, table["dense"]))
        keyed, dense_keyed = ([row for row in side.values() if row["found"]] for side in (rows, table["dense"]))
        each = [perplexity([ours]) / perplexity([theirs]) - 1 for ours, theirs in zip(plain, dense_plain, strict=True)]
        found = joined(keyed, "found")
        far = joined(keyed, "distances") > options.length * TOP_K // BLOCKS
        cells = [
            name,
            f"{perplexity(plain):.2f}",
            f"{perplexity(plain) / perplexity(dense_plain) - 1:+.2%}",
            f"{min(each):+.1%} to {max(each):+.1%}",
            f"{perplexity(keyed) / perplexity(dense_keyed) - 1:+.2%}",
            *(f"{some.sum()} of {len(some)}" for some in (found, found[joined(dense_keyed, "found")], found[far])),
        ]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=["train", "measure", "report"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--html", type=Path, default=Path("/usr/share/doc/debian-handbook/html/en-US"))
    parser.add_argument("--length", type=int, choices=[2048, 4096, 8192], default=2048)
    parser.add_argument("--documents", type=int, choices=range(1, 7), default=6, help="of each kind")
    parser.add_argument("--passkeys", type=int, choices=range(1, 25), default=24, help="in a document")
    arguments, rest = parser.parse_known_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    {"train": train, "measure": measure, "report": report}[arguments.stage](arguments, rest)
