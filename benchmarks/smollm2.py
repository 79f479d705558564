"""Two figures that need a trained model, measured on SmolLM2-135M-Instruct. A CPU is enough.

python -m benchmarks.smollm2 acceptance     how often the n-gram draft is right
python -m benchmarks.smollm2 batching       how often a BF16 result changes with its neighbours
"""

import argparse
import json

from msa_jax import LLM, NGramDraft, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = """def summarize(rows):
    total = 0
    largest = None
    for row in rows:
        total += row["amount"]
        if largest is None or row["amount"] > largest["amount"]:
            largest = row
    return {"total": total, "largest": largest, "count": len(rows)}"""
PROSE = (
    "The ferry leaves the north pier at seven each morning and reachs the island in forty minutes. Bicycles travel "
    "free, but cars must be booked a day ahead. In winter the last boat returns at four, and in summer at nine. "
    "Tickets are sold on board, and children under six do not need one."
)
TASKS = {
    "copy-heavy": [
        f"Rename the variable total to subtotal in this function, and give the whole function.\n\n{CODE}",
        f"Add type hints to this function, and give the whole function.\n\n{CODE}",
        f"Fix the spelling in this text, and change nothing else.\n\n{PROSE}",
        f"Repeat this text word for word.\n\n{PROSE}",
    ],
    "open-ended": [
        "Why is the sky blue?",
        "Write a short story about a lighthouse.",
        "Give me advice on learning to cook.",
        "Explain what a hash table is.",
    ],
}
SIZES = {"max_len": 512, "max_batch": 4, "chunk_size": 128}


def chats(texts):
    return [[{"role": "user", "content": text}] for text in texts]


def acceptance():
    llm = LLM(MODEL, dtype="float32", draft=NGramDraft(4), **SIZES)
    for task, texts in TASKS.items():
        completions = llm.generate(chats(texts), SamplingParams(max_tokens=100))
        tokens = sum(len(completion.token_ids) for completion in completions)
        drafted = sum(completion.drafted_tokens for completion in completions)
        accepted = sum(completion.accepted_tokens for completion in completions)
        rates = {"acceptance": round(accepted / drafted, 2), "tokens_per_step": round(tokens / (tokens - accepted), 2)}
        print(json.dumps({"task": task, "tokens": tokens, "drafted": drafted, "accepted": accepted, **rates}))


def batching():
    llm = LLM(MODEL, dtype="bfloat16", prefix_caching=False, **SIZES)
    prompts = chats(text for texts in TASKS.values() for text in texts)
    params = SamplingParams(max_tokens=32, temperature=0.8, seed=0, ignore_eos=True)
    together = llm.generate(prompts, params)
    same = sum(llm.generate([p], params)[0].token_ids == c.token_ids for p, c in zip(prompts, together, strict=True))
    print(json.dumps({"prompts": len(prompts), "tokens_each": params.max_tokens, "same_alone_and_batched": same}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=["acceptance", "batching"])
    {"acceptance": acceptance, "batching": batching}[parser.parse_args().name]()
