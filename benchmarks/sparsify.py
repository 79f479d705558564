"""Sparsify SmolLM2-135M-Instruct on half of the Debian Administrator's Handbook, and test it on the other half.

python -m benchmarks.sparsify train FOLDER      writes the training text, and runs `msa sparsify` on it
python -m benchmarks.sparsify measure FOLDER    adds a line to FOLDER/results.jsonl for each document and variant
python -m benchmarks.sparsify report FOLDER     prints the table

A CPU is enough. `train` and `measure` resume where they were stopped.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np

from benchmarks import handbook
from msa_jax import load_model
from msa_jax.cli import app
from msa_jax.research import graft
from msa_jax.research.layerwise import run_layer
from msa_jax.weights import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 8192
TRAINING = ["--length", str(LENGTH), "--sequences", "6", "--steps", "100"]
PARAGRAPHS_APART = 300
"""Between the starts of two documents. One takes about 120."""
FAR = 6100
"""A passkey hidden before this token is beyond the last 16 blocks of any question."""
VARIANTS = ["dense", *(f"{kind} {k}" for k in (16, 4) for kind in ("trained", "initial", "random", "window"))]


def train(options):
    text = options.folder / "first-half.txt"
    text.write_text("".join(handbook.halves(options.html)[0]), encoding="utf-8")
    app(["sparsify", MODEL, str(options.folder / "model"), str(text), *TRAINING], standalone_mode=False)


def variant(name, dense, folder):
    """Every sparse variant reads the first block and the query's own. The indexers run in FP8, as `LLM`'s do."""
    if name == "dense":
        return dense
    kind, top_k = name.split()
    if kind == "trained":
        model = load_model(folder / "model")
    else:
        config, rng = graft.sparse_config(dense.config, init_blocks=1), np.random.default_rng(0)
        indexers = [graft.initial_indexer(layer.attention, config, LENGTH, seed=0) for layer in dense.layers]
        if kind == "random":
            shape = indexers[0]["index_qk"].shape
            indexers = [weights | {"index_qk": rng.normal(0, shape[1] ** -0.5, shape)} for weights in indexers]
        model = graft.with_indexers(dense, config, indexers)
    local_blocks = int(top_k) - 1 if kind == "window" else 1
    return model.reconfigured(top_k=int(top_k), local_blocks=local_blocks, index_dtype="float8_e4m3fn")


@jax.jit
def predict(model, stream, targets):
    logits = model.logits(model.norm(stream))
    return jax.nn.logsumexp(logits, axis=-1) - logits[np.arange(len(targets)), targets], logits.argmax(-1) == targets


def scores(model, dense, document):
    """A passkey counts if each of its digits is the likeliest token, which is when greedy decoding would give it."""
    stream = model.embed.lookup(document.tokens)
    for layer in model.layers:
        stream, _ = run_layer(layer, stream)
    targets = np.roll(document.tokens, -1)
    parts = [predict(dense, stream[at : at + 256], targets[at : at + 256]) for at in range(0, LENGTH, 256)]
    loss, right = (np.roll(np.concatenate(part), 1) for part in zip(*parts, strict=True))
    counted = document.prose & (np.arange(LENGTH) > 0)
    return {
        "tokens": int(counted.sum()),
        "loss": float(loss[counted].mean()),
        "late_tokens": int(counted[LENGTH // 2 :].sum()),
        "late_loss": float(loss[LENGTH // 2 :][counted[LENGTH // 2 :]].mean()),
        "hidden_at": document.hidden_at,
        "found": [bool(right[answer].all()) for answer in document.answers],
    }


def results(folder):
    path = folder / "results.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def measure(options):
    dense, tokenizer, held_out = load_model(MODEL), load_tokenizer(MODEL), handbook.halves(options.html)[1]
    for number in range(options.documents):
        document = handbook.document(held_out[number * PARAGRAPHS_APART :], tokenizer, LENGTH, seed=number)
        for name in options.variants:
            if not any((row["variant"], row["document"]) == (name, number) for row in results(options.folder)):
                row = {"variant": name, "document": number}
                row |= scores(variant(name, dense, options.folder), dense, document)
                with (options.folder / "results.jsonl").open("a") as file:
                    print(json.dumps(row), file=file)
                print(json.dumps(row), flush=True)


def report(options):
    """Each variant is set against dense attention on the same documents."""
    table = {(row["variant"], row["document"]): row for row in results(options.folder)}

    def perplexity(name, documents, prefix=""):
        losses, counts = ([table[name, number][prefix + key] for number in documents] for key in ("loss", "tokens"))
        return np.exp(np.average(losses, weights=counts))

    def excess(name, documents, prefix=""):
        return f"{perplexity(name, documents, prefix) / perplexity('dense', documents, prefix) - 1:+.1%}"

    print("| Variant | Tokens | Perplexity | Over dense | By document | Last 4K tokens | Passkeys | Far ones |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in VARIANTS:
        if documents := [n for n in range(options.documents) if (name, n) in table and ("dense", n) in table]:
            found = [hit for number in documents for hit in table[name, number]["found"]]
            places = [at for number in documents for at in table[name, number]["hidden_at"]]
            far = [hit for hit, at in zip(found, places, strict=True) if at < FAR]
            cells = [
                name,
                f"{sum(table[name, number]['tokens'] for number in documents):,}",
                f"{perplexity(name, documents):.2f}",
                excess(name, documents),
                " ".join(excess(name, [number]) for number in documents),
                excess(name, documents, "late_"),
                f"{sum(found)} of {len(found)}",
                f"{sum(far)} of {len(far)}",
            ]
            print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=["train", "measure", "report"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--html", type=Path, default=Path("/usr/share/doc/debian-handbook/html/en-US"))
    parser.add_argument("--documents", type=int, choices=range(1, 6), default=3)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    {"train": train, "measure": measure, "report": report}[arguments.stage](arguments)
