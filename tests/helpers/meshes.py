"""Scenarios that need several devices. JAX fixes their number at its start, so each runs in a process of its own.

python -m tests.helpers.meshes SCENARIO ARGUMENT... prints its result as JSON.
"""

import dataclasses
import json
import sys

import jax
import numpy as np
from flax import nnx

from msa_jax import LLM, Choices, Eagle3Draft, MTPDraft, NGramDraft, SamplingParams, load_model, make_mesh, save_model
from msa_jax.engine.device.budget import budget
from msa_jax.parallel import collectives
from msa_jax.weights.hugging_face import slabs
from msa_jax.weights.hugging_face.tensors import Tensor
from msa_jax.weights.layers import read_ahead
from msa_jax.weights.load import Checkpoint, stored_formats
from msa_jax.weights.parameters import parameters
from msa_jax.weights.placing import shard_model
from pallas_kernels.products.folded import Folded
from pallas_kernels.products.packed import Packed
from tests.helpers.overrides import override

PROMPTS = [np.random.default_rng(n).integers(0, 251, n).tolist() for n in (61, 3, 38, 17, 45)]
GREEDY = [SamplingParams(max_tokens=count, logprobs=1) for count in (6, 12, 2, 9, 4)]
SAMPLED = SamplingParams(max_tokens=5, temperature=1.0, seed=3)


def engine(source, mesh, every_bucket=False, **options):
    """Its 12 pages a rank are too few for the prompts of one rank, so requests wait and are preempted."""
    sizes = {"max_len": 80, "num_pages": 12, "max_batch": 3, "chunk_size": 32, "decode_steps": 2}
    llm = LLM(source, dtype="float32", index_dtype="float32", mesh=mesh, **sizes | options)
    del llm.engine.scheduler.buckets[: 0 if every_bucket else -2]  # Each costs a compilation.
    # The `model` ranks deal out the selection in some steps, and not in others.
    llm.engine.scheduler.sizes = dataclasses.replace(llm.engine.sizes, least_spared=1)
    return llm


def answers(llm, everything=False):
    """Five requests leave three of eight ranks idle, and the last request runs with all other ranks idle."""
    completions = llm.generate(PROMPTS, GREEDY) + llm.generate([PROMPTS[0]], GREEDY[0])
    result = {"tokens": [c.token_ids for c in completions], "logprobs": [x for c in completions for x in c.logprobs]}
    if everything:
        result["sampled"] = [c.token_ids for c in llm.generate(PROMPTS, SAMPLED)]
        result["greedy"] = [c.token_ids for c in llm.generate(PROMPTS[:2], SamplingParams(max_tokens=6))]
        result["scores"] = [x for scores in llm.score(PROMPTS) for x in scores]
    return result


def bytes_on(device, tree):
    return sum(s.data.nbytes for x in jax.tree.leaves(tree) for s in x.addressable_shards if s.device == device)


def eight_devices(plain, quantized, saved, *names):
    """The 2x4 mesh gets the quantized checkpoint, and is asked the most."""
    jax.config.update("jax_num_cpu_devices", 8)
    results, last = {}, jax.devices()[3]
    collectives.LEAST_SPLIT_BYTES = 1  # The `model` ranks split the rows wherever their number allows.
    collectives.MOST_SUMMED_BYTES = 2**12  # Prompts' rows are scattered, and those of decode steps summed.
    for name in names:
        source, mesh = quantized if name == "2x4" else plain, make_mesh(*map(int, name.split("x")))
        llm = engine(source, mesh, every_bucket=name == "2x4")
        runner, dtypes = llm.engine.runner, dict.fromkeys(("dtype", "index_dtype", "kv_dtype"), "float32")
        planned = budget(llm.model.config, stored_formats(source), runner.sizes, mesh, **dtypes)
        sent = collectives.list_collectives(runner.trace(llm.engine.scheduler.buckets[-1]).jaxpr.jaxpr)
        results[name] = answers(llm, everything=name == "2x4") | {
            "dealt": sum(calls for bucket, calls in runner.calls.items() if bucket.dealt),
            "split": any(x.kind == "scatter" and x.ranks == mesh.shape["model"] for x in sent),
            "planned": [planned.weights, planned.page * llm.num_pages],
            "held": [bytes_on(last, runner.weights), bytes_on(last, runner.state.caches)],
        }

    # From a quantized checkpoint to one mesh, through Orbax to another, and then called as a plain model.
    save_model(llm.model, saved)
    model = load_model(saved, mesh=make_mesh(2, 2))
    tokens = np.array([prompt[:38] for prompt in PROMPTS[::2]])
    results["logits"] = np.asarray(model(tokens, np.array([38, 0, 29]))).tolist()
    return results


def cut_experts(source, saved):
    """In bfloat16 the weights are packed. They go from one mesh through a save to another, and then to none."""
    jax.config.update("jax_num_cpu_devices", 4)
    save_model(load_model(source, dtype="bfloat16", mesh=make_mesh(1, 2)), f"{saved}/first")
    model = load_model(f"{saved}/first", dtype="bfloat16", mesh=make_mesh(2, 2))
    save_model(model, f"{saved}/second")
    tokens, lengths = np.array([PROMPTS[2]] * 2), np.array([38, 38])
    return {
        "words": model.layers[0].mlp.down.get_value().words.addressable_shards[0].data.shape,
        "bfloat16": np.asarray(model(tokens, lengths))[1].tolist(),
        "float32": np.asarray(load_model(source, mesh=make_mesh(2, 2))(tokens, lengths))[1].tolist(),
    }


def on_another_device(source, saved):
    """The ids of the devices that hold what each way of loading gives, where the default device is the second."""
    jax.config.update("jax_num_cpu_devices", 2)
    save_model(load_model(source, "bfloat16"), saved)
    held = {}
    with jax.default_device(jax.devices()[1]):
        for kind, folder in ("hf", source), ("orbax", saved):
            held[f"{kind} model"] = load_model(folder, "bfloat16")
            parts = read_ahead(Checkpoint(folder, "bfloat16"), [1])
            held[f"{kind} layer"] = next(parts), parts
        runner = LLM(saved, num_pages=4, max_len=16).engine.runner
        held["engine"] = runner.weights, runner.state
    arrays = {name: [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)] for name, tree in held.items()}
    return {name: sorted({x.device.id for x in leaves}) for name, leaves in arrays.items()}


def changed_model(source, saved, mesh):
    """Logits after a step of SGD, then after a save, and then with modules that add to their results."""
    model, tokens, lengths = load_model(source, mesh=mesh), np.array([PROMPTS[2]]), np.array([38])
    logits = jax.jit(lambda model: model(tokens, lengths)[0])
    gradients = nnx.jit(nnx.grad(lambda model: -jax.nn.log_softmax(logits(model))[:, 0].mean()))(model)
    nnx.update(model, jax.tree.map(lambda weight, gradient: weight - 0.3 * gradient, nnx.state(model), gradients))
    results = {"trained": logits(model)}
    save_model(model, saved)
    results["saved"] = logits(load_model(saved))
    first, second = model.layers
    for module in first, first.attention.out, first.mlp, second.attention, second.mlp.shared.down:
        override(module, lambda y: y + np.linspace(-1, 1, y.shape[-1], dtype=np.float32))
    results["overridden"] = logits(model)
    return {name: np.asarray(x).tolist() for name, x in results.items()}


def with_whole_shared_expert(source, mesh):
    """Its weights are new Params, which name no axes, so every device has all of them."""
    model = load_model(source)
    shared = model.layers[1].mlp.shared
    for projection in shared.gate_up, shared.down:
        projection.weight = nnx.Param(projection.weight[...])
    return np.asarray(shard_model(model, mesh)(np.array([PROMPTS[2]]), np.array([38]))[0]).tolist()


def changed_on_mesh(source, saved):
    """Each group lies on two devices, the index key on all, and the vocabulary is padded."""
    jax.config.update("jax_num_cpu_devices", 8)
    mesh = make_mesh(1, 8)
    return changed_model(source, saved, mesh) | {"whole": with_whole_shared_expert(source, mesh)}


def packed_slabs(source):
    """The parameters that are packed, and those that differ from a whole model's that is then put on the mesh."""
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = make_mesh(2, 2)
    expected = parameters(shard_model(load_model(source, "bfloat16"), mesh))
    slabs.SLAB_BYTES = 6000
    loaded = parameters(load_model(source, "bfloat16", mesh=mesh))

    def same(a, b):
        return a.sharding.is_equivalent_to(b.sharding, a.ndim) and np.array_equal(a, b)

    return {
        "packed": [name for name, weight in loaded.items() if isinstance(weight, Packed)],
        "differ": [name for name in loaded if not jax.tree.all(jax.tree.map(same, loaded[name], expected[name]))],
    }


def in_fp8(source):
    """The folded weights that differ from one device's, and the scores of a prompt on both."""
    jax.config.update("jax_num_cpu_devices", 4)
    alone, spread = (engine(source, mesh, activation_dtype="float8_e4m3fn") for mesh in (None, make_mesh(2, 2)))
    whole, cut = parameters(alone.model), parameters(spread.model)
    by_columns = [name for name in whole if name.endswith(("down", "out.weight"))]
    assert all(isinstance(cut[name], Folded) for name in by_columns)
    runner, dtypes = spread.engine.runner, dict.fromkeys(("dtype", "index_dtype", "kv_dtype"), "float32")
    dtypes["activation_dtype"] = "float8_e4m3fn"
    planned = budget(spread.model.config, stored_formats(source), runner.sizes, runner.mesh, **dtypes)
    assert planned.weights == bytes_on(jax.devices()[3], runner.weights)
    return {
        "differ": [
            name for name in by_columns if not jax.tree.all(jax.tree.map(np.array_equal, whole[name], cut[name]))
        ],
        "scores": [llm.score([PROMPTS[2]])[0] for llm in (alone, spread)],
    }


def drafts(source, eagle, *names):
    jax.config.update("jax_num_cpu_devices", 4)
    model, results = load_model(source), {}
    kinds = {"ngram": NGramDraft(2, min_match=1), "mtp": MTPDraft(2), "eagle": Eagle3Draft(eagle, 2)}
    for name in names:
        results[name] = {"proposed": []}
        for mesh in (None, make_mesh(2, 2)):
            llm = engine(model, mesh, draft=kinds[name])
            llm.engine.submit(request := llm.frontend.requests(PROMPTS[0][:20] * 2, SamplingParams())[0])
            while not request.in_flight:
                llm.engine.step()
            # Random drafts are never accepted, so they are read where they wait: in the first rank's last seat.
            results[name]["proposed"].append(np.asarray(llm.engine.runner.state.seats.tokens)[2].tolist())
            llm.engine.abort(request)
        results[name]["tokens"] = [c.token_ids for c in llm.generate(PROMPTS, SamplingParams(max_tokens=6))]
    return results


def replayed(source, mesh):
    """Captures from the engine and the model, with one prompt's blocks forced, differently for each group."""
    llm, own = engine(load_model(source, mesh=mesh).reconfigured(top_k=2), mesh), np.arange(70)[:, None, None] // 8
    forced = [None, None, [Choices(), Choices(own * np.arange(4)[:, None] // 3)], None, None]
    completions = llm.generate(PROMPTS, GREEDY, capture=True, forced=forced)
    tokens = np.array([prompt + [0] * (61 - len(prompt)) for prompt in PROMPTS])
    logits, choices = llm.model.capture(tokens, np.array(list(map(len, PROMPTS))), forced=forced)
    ids = jax.tree.leaves(([c.choices for c in completions], choices))
    return {
        "tokens": [c.token_ids for c in completions],
        "logprobs": [x for c in completions for x in c.logprobs] + np.asarray(logits[..., 0]).ravel().tolist(),
        "choices": [x.tolist() for x in ids],
    }


def replays(source):
    jax.config.update("jax_num_cpu_devices", 8)
    return [replayed(source, make_mesh(*shape)) for shape in ((2, 2), (1, 8))]


class Odd:
    """A guide that allows the tokens with odd ids."""

    def masks(self, drafts):
        return np.full((1 + len(drafts), 8), 0xAAAAAAAA, np.uint32)

    def push(self, token):
        assert token % 2


def ruled(source, mesh):
    """Neighbours differ in their settings, so that a rank that took another request's would show."""
    llm, few = engine(source, mesh, draft=NGramDraft(2, min_match=1)), {"allowed_token_ids": range(4)}
    settings = [few | {"frequency_penalty": 0.4}, {"top_p": 0.5}, few | {"repetition_penalty": 3}, {}, {"top_k": 2}]
    requests = [
        llm.frontend.requests(prompt, SamplingParams(12, 0.8, seed=0, logprobs=2, **own))[0]
        for prompt, own in zip(PROMPTS, settings, strict=True)
    ]
    requests[3].guide = Odd()
    list(llm.engine.run(requests))
    assert not any(request.error for request in requests)
    return {"tokens": [r.tokens.tolist() for r in requests], "logprobs": [x for r in requests for x in r.logprobs]}


def rules(source):
    jax.config.update("jax_num_cpu_devices", 4)
    return ruled(source, make_mesh(1, 2)), ruled(source, make_mesh(1, 4))


def one_of_two_processes(source, address, index, extent):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    experts_read, fill = set(), Tensor.fill

    def watched(tensor, *span):
        if ".experts." in tensor.name:
            experts_read.add(int(tensor.name.split(".")[-3]))
        return fill(tensor, *span)

    Tensor.fill = watched
    llm = engine(source, make_mesh(data=2, model=2))
    try:
        refusal = llm.generate([[int(index)]]) and ""
    except ValueError as error:
        refusal = str(error)
    try:
        other_choices = llm.generate([[1]], forced=[[Choices(), Choices(experts=[[int(index), 2]])]]) and ""
    except ValueError as error:
        other_choices = str(error)
    held = {x.is_fully_addressable for x in jax.tree.leaves(parameters(llm.model))}
    result = {"experts_read": sorted(experts_read), "refusals": [refusal, other_choices], "whole": any(held)}
    if extent == "capture":
        result["experts"] = llm.generate([PROMPTS[1]], GREEDY[2], capture=True)[0].choices[1].experts.tolist()
    return answers(llm) | result


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling takes nearly all of the time.
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
