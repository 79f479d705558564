import functools
import json
import os
import re

import pytest

from msa_jax import LLM, llm
from msa_jax.engine.device.budget import budget
from msa_jax.engine.host.buckets import Sizes
from msa_jax.weights import load_config, resolve
from msa_jax.weights.formats import Formats

VISION_BYTES = 2 * (631_185_920 + 234_381_312)


@pytest.fixture
def plan(msa, monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.endswith("_MEM_FRACTION")})
    return functools.partial(msa, "plan")


@pytest.mark.parametrize(
    ("formats", "released_gb"),
    [(Formats(), 854.2), (Formats("mxfp8", "mxfp8"), 443.7), (Formats("mxfp8", "nvfp4"), 250.1)],
)
def test_the_sums_give_the_released_sizes(formats, released_gb):
    dtypes = {"dtype": "bfloat16", "index_dtype": "bfloat16", "kv_dtype": None}
    needs = budget(load_config("minimax-m3"), formats.of, Sizes(128, 1024, 1, 128), None, **dtypes)
    # A checkpoint holds one global scale for each NVFP4 matrix, and a device one for each row.
    row_scales = 57 * 128 * (2 * 3072 + 6144) * 4 if formats.experts == "nvfp4" else 0
    assert round((needs.weights - row_scales + VISION_BYTES) / 1e9, 1) == released_gb
    assert needs.page == 128 * (122_880 + 14_592)


def test_a_config_alone_is_planned_and_the_figures_add_up(plan, tmp_path):
    config = json.loads((resolve("minimax-m3") / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, out, _ = plan(tmp_path, "--mesh", "2x4", "--mem-fraction", 0.9)
    available, weights, workspace, cache = map(float, re.findall(r"^  \w+ +([\d.]+) GiB", out, re.MULTILINE))
    each, total = (int(n.replace(",", "")) for n in re.search(r"Context: (\S+) tokens.*, (\S+) in all", out).groups())
    assert (status, available, total) == (0, 71.1, 2 * each)
    assert 250.1e9 / 8 < weights * 2**30 < 250.1e9 / 8 + 3e9
    assert cache == pytest.approx(0.95 * (available - weights) - workspace, abs=0.2)
    # A device holds one of the four groups, and all of the FP8 index keys.
    assert each * (122_880 / 4 + 14_592 / 2) / 2**30 == pytest.approx(cache, abs=0.05)


def test_llm_refuses_before_loading_what_the_plan_says_does_not_fit(plan, monkeypatch):
    status, out, _ = plan("minimax-m3", "--gpu", "h100", "--max-batch", 16, "--chunk-size", 1024)
    assert status == 1 and out.splitlines()[-1].startswith("It does not fit. `msa score`")
    weights, workspace = (re.search(rf"{name} +(\S+ GiB)", out)[1] for name in ("Weights", "Workspace"))
    monkeypatch.setattr(llm, "load_model", None)
    with pytest.raises(ValueError, match=f"not fit: .* needs {weights} of weights, {workspace} of .*_MEM_FRACTION"):
        LLM("minimax-m3", max_batch=16, chunk_size=1024)


@pytest.mark.parametrize(("weights", "gpu"), [("nvfp4", "h100"), ("mxfp8", "h200")])
def test_four_cards_hold_m3_unless_the_user_sets_a_smaller_share(plan, weights, gpu):
    arguments = "--weights", weights, "--gpu", gpu, "--mesh", "1x4"
    assert (plan(*arguments)[0], os.environ.pop("XLA_CLIENT_MEM_FRACTION")) == (0, "0.92")
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.75"
    assert plan(*arguments)[0] == 1
    assert "XLA_CLIENT_MEM_FRACTION" not in os.environ  # JAX refuses the two together.


def test_a_request_that_the_cache_cannot_hold_fails_the_plan(plan):
    status, out, _ = plan("--weights", "nvfp4", "--mesh", "1x4", "--max-len", 2**20)
    assert status == 1 and "One request of 1,048,576 tokens does not fit" in out


def test_a_draft_is_counted(plan, tmp_path):
    eagle = {"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    eagle |= {"hidden_size": 6144, "intermediate_size": 16384, "num_attention_heads": 64, "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(eagle | {"vocab_size": 200064, "draft_vocab_size": 32000}))

    def figures(*draft):
        out = plan("--weights", "nvfp4", "--mesh", "1x8", *draft)[1].replace(",", "")
        return float(re.search(r"Weights +(\S+)", out)[1]), int(re.search(r"(\d+) bytes a token", out)[1])

    (weights, token), (more_weights, more_token) = figures(), figures("--draft", tmp_path)
    rows = 200064 + 32000 + 3 * 6144 + (2 * 3 + 1) * 8192 + 3 * 16384
    assert more_weights - weights == pytest.approx(rows * 6144 * 2 / 2**30, abs=0.1)
    assert more_token - token == 32768


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--mesh", "8", "--mesh is '8'; it must be DATAxMODEL"),
        ("--mesh", "0x4", "data is 0"),
        ("--mesh", "1x3", "must divide num_heads=64"),
        ("--gpu", "v100", "--gpu is 'v100'"),
        ("--gpus", 8, "--gpus needs --prompt-len and --output-len"),
        ("--prompt-len", 100, "--prompt-len and --output-len go together"),
        ("--offload", 58, "offload is 58"),
        ("--weights", "int4", "--weights is 'int4'"),
        ("--activation-dtype", "int8", "activation_dtype='int8' must be"),
        ("--mem-fraction", 2, "--mem-fraction is 2.0"),
        ("--revision", "v1", "only a Hub id has revisions"),
    ],
)
def test_a_bad_option_gets_one_line(plan, option, value, message):
    status, out, err = plan(option, value)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_a_config_alone_tells_the_size_of_its_tower(plan):
    def weights(*options):
        status, out, _ = plan("minimax-m3", "--mesh", "2x4", "--weights", "nvfp4", *options)
        assert status == 0
        return float(re.search(r"Weights +([\d.]+) GiB", out)[1])

    assert weights("--vision") - weights() == pytest.approx(VISION_BYTES / 2**30, abs=0.1)
    status, _, errors = plan("tiny-m3", "--vision")
    assert status == 2 and "holds no vision tower" in errors


@pytest.mark.parametrize(("gpu", "gib"), [("RTX 4090", 23), ("4090", 23), ("B200", 178), ("47.5", 47.5), ("24GiB", 24)])
def test_a_card_is_given_by_name_or_by_size(plan, gpu, gib):
    assert f"92% of {gib:.1f} GiB" in plan("tiny-m3", "--gpu", gpu)[1]


def test_offload_makes_m3_fit_one_card(plan):
    status, out, _ = plan("--weights", "nvfp4", "--gpu", "h200")
    assert status == 1 and "--offload auto" in out
    status, out, _ = plan("--weights", "nvfp4", "--gpu", "h200", "--offload", "auto")
    on_device, on_host = (float(re.search(rf"{before} +([\d.]+) GiB", out)[1]) for before in ("Weights", "layers, in"))
    assert status == 0 and (on_device + on_host) * 2**30 == pytest.approx(250.1e9 - VISION_BYTES, rel=0.005)


def test_the_fastest_mesh_that_fits_is_recommended_and_planned(plan):
    status, out, _ = plan("--weights", "mxfp8", "--gpu", "a100", "--prompt-len", 1000, "--output-len", 500)
    rows = {mesh: rest.replace(",", "").split() for mesh, rest in re.findall(r"^  (\dx\d) (.*)", out, re.MULTILINE)}
    best = max(rows, key=lambda mesh: int(rows[mesh][3]))
    flags = re.search(r"Recommended: (.*)", out)[1].split()
    assert (status, flags) == (0, ["--mesh", best, "--max-batch", rows[best][0], "--chunk-size", rows[best][1]])
    assert len(rows) > 2 and "Nothing was timed on this card" in out
    assert out.endswith(plan("--weights", "mxfp8", "--gpu", "a100", *flags)[1])


@pytest.mark.parametrize(("weights", "gains"), [("mxfp8", True), ("plain", False)])
def test_fp8_activations_give_quantized_weights_speed_and_room(plan, weights, gains):
    def figures(*options):
        job = "--gpu", "h200", "--mesh", "1x8", "--prompt-len", 8192, "--output-len", 64
        out = plan("--weights", weights, *job, "--max-batch", 64, "--chunk-size", 8192, *options)[1].replace(",", "")
        return int(re.search(r"  1x8 .* (\d+)\n", out)[1]), int(re.search(r"(\d+) pages", out)[1])

    before, after = figures(), figures("--activation-dtype", "float8_e4m3fn")
    assert (after[0] > 1.05 * before[0] and after[1] > before[1]) if gains else after == before


def test_a_job_that_fits_no_mesh_or_no_max_len_is_refused(plan):
    status, out, _ = plan("--weights", "nvfp4", "--gpus", 1, "--prompt-len", 100, "--output-len", 100)
    assert status == 1 and out.startswith("No mesh holds the model")
    status, _, err = plan("--prompt-len", 32768, "--output-len", 1)
    assert status == 2 and "add up to 32769; --max-len is 32768" in err
