"""Images in chats, from Python and over HTTP, against Transformers' processor and model."""

from pathlib import Path

import jax
import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from fastapi.testclient import TestClient

from msa_jax import LLM, SamplingParams, load_model
from msa_jax.model.packing import whole_sequences
from msa_jax.research import score_by_layers
from msa_jax.serving.server.app import Settings, make_app
from msa_jax.vision import splicing
from tests.engine.device.test_runner import compilations
from tests.helpers.chats import IMAGE_TOKENS, m3_tokenizer
from tests.helpers.checkpoints import load_torch
from tests.helpers.engines import small_llm
from tests.helpers.images import TALL, WIDE, by_url, data_url, encoded, photo, with_images

GREEDY = SamplingParams(max_tokens=4, logprobs=0)


def text(length, seed=0):
    return bytes(np.random.default_rng(seed).integers(97, 123, length).tolist()).decode()


LONG = [with_images(text(180), WIDE, text(1900, 1), TALL, text(400, 2))]


@pytest.fixture(scope="module")
def theirs(checkpoint):
    """Transformers' prompt for `LONG`, its logits, and its greedy tokens."""
    tokenizer = m3_tokenizer(IMAGE_TOKENS)
    parts = transformers.MiniMaxM3VLImageProcessor(), tokenizer, transformers.MiniMaxM3VLVideoProcessor()
    processor = transformers.MiniMaxM3VLProcessor(*parts, chat_template=tokenizer.chat_template)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(LONG, **options)
    inputs = {name: inputs[name] for name in ("input_ids", "attention_mask", "pixel_values", "image_grid_thw")}
    model = load_torch(checkpoint)
    with torch.no_grad():
        logits = model(**inputs, use_cache=False).logits[0].numpy()
        tokens = model.generate(**inputs, max_new_tokens=GREEDY.max_tokens, do_sample=False)[0].tolist()
    return tokens[: len(logits)], logits, tokens[len(logits) :]


@jax.jit
def logits_from(model, embeddings):
    spans = whole_sequences(np.array([len(embeddings)], np.int32), 1, len(embeddings), model.config.block_size)
    tokens = np.zeros(len(embeddings), np.int32)
    return model.logits(
        model.trace(tokens, model.init_cache(spans.page_table.size), spans, embeddings=embeddings).hidden
    )


def test_two_images_in_a_long_text_give_the_logits_of_transformers(llm, theirs):
    prompt, logits, _ = theirs
    (request,) = llm.frontend.requests(LONG, GREEDY)
    assert request.tokens.tolist() == prompt
    embeddings = np.asarray(llm.model.embed.weight[...])[prompt]
    for part in request.embedded:
        embeddings[part.start : part.end] = part.vectors[:]
    np.testing.assert_allclose(logits_from(llm.model, embeddings), logits, atol=1e-4, rtol=0)


def test_scoring_by_layers_gives_the_scores_of_transformers(checkpoint, theirs):
    prompt, logits, _ = theirs
    (scored,) = score_by_layers(checkpoint, LONG, "float32", "float32", vision=True, chunk_size=256)
    expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose(scored.logprobs, expected, atol=1e-4, rtol=0)


def test_the_engine_gives_the_tokens_and_scores_of_transformers(llm, theirs):
    prompt, logits, continuation = theirs
    first, _ = llm.frontend.requests(LONG, GREEDY)[0].embedded
    assert first.start < llm.engine.sizes.chunk_size < first.end
    assert llm.chat(LONG, GREEDY)[0].token_ids == continuation
    expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose(llm.score([LONG])[0], expected, atol=1e-4, rtol=0)


def test_the_cache_tells_images_apart_and_spares_the_tower(llm, monkeypatch):
    encoded_sizes, encode = [], splicing.encode
    monkeypatch.setattr(splicing, "encode", lambda tower, x: encoded_sizes.append(x.shape) or encode(tower, x))
    dot = WIDE.copy()
    dot.putpixel((0, 0), (1, 2, 3))
    # The last has the same bytes as the first, and as many tokens.
    images = [WIDE, WIDE.copy(), dot, photo(196, 336)]
    assert images[3].tobytes() == WIDE.tobytes()
    replies = [llm.chat([with_images(text(150, 3), image, text(150))], GREEDY)[0] for image in images]
    assert [reply.cached_tokens for reply in replies] == [0, 384, 128, 128]
    assert encoded_sizes == [(196, 336, 3), (196, 336, 3), (336, 196, 3)]
    np.testing.assert_allclose(replies[1].logprobs, replies[0].logprobs, atol=1e-5)


def prompt_of(llm, *messages):
    (request,) = llm.frontend.requests(list(messages), GREEDY, image_folder=Path())
    return request.tokens, [(part.start, part.key) for part in request.embedded]


def test_every_spelling_of_a_part_is_the_same_prompt(llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TALL.save("tall.png")
    url = data_url(encoded(TALL))
    for part in (
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "image_url", "image_url": "tall.png"},
        {"type": "image_pil", "image_pil": TALL},
        {"type": "image", "path": tmp_path / "tall.png", "text": None, "image": None},
        {"type": "image", "url": url},
    ):
        assert prompt_of(llm, {"role": "user", "content": [part]}) == prompt_of(llm, with_images(TALL))
    assert llm.chat([with_images(Path("tall.png"))], GREEDY) == llm.chat([with_images(TALL)], GREEDY)


def test_images_follow_their_tool_results_and_text_cannot_forge_one(llm):
    calls = [{"id": name, "function": {"name": "look"}} for name in "ab"]
    a, b = (with_images(x, role="tool") | {"tool_call_id": name} for name, x in zip("ab", (WIDE, TALL), strict=True))
    opening = with_images(IMAGE_TOKENS[0]), {"role": "assistant", "tool_calls": calls}
    tokens, images = prompt_of(llm, *opening, b, a)
    assert (tokens, images) == prompt_of(llm, *opening, a, b)
    assert tokens.count(llm.model.vision.settings.image_token_id) == 12 * 7 + 4 * 10
    with pytest.raises(ValueError, match="it has 1 images, but the chat template gives 2"):
        llm.chat([with_images(IMAGE_TOKENS[0], TALL)], GREEDY, allow_special_tokens=True)


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (with_images("a", Path("missing.png")), "prompt 0: the image in part 1 of message 0: 'missing.png' is not a"),
        ({"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}, "video is not supported"),
        ({"role": "user", "content": [{"type": "image"}]}, "part 0 of message 0 is"),
        (with_images(TALL, role="assistant"), "cannot hold an image"),
        (with_images(*[WIDE] * 5000), "the limit is 2815"),
        (with_images(*[WIDE] * 40), r"with its images it has \d+ tokens or more; the limit is 2815"),
    ],
)
def test_a_bad_chat_is_refused_before_any_image_is_decoded(llm, message, error, monkeypatch):
    monkeypatch.delattr(splicing, "read_pixels")
    with pytest.raises(ValueError, match=error):
        llm.chat([message], GREEDY)


def test_without_the_tower_the_message_says_how_to_load_it(checkpoint):
    with pytest.raises(ValueError, match="give LLM vision=True, or msa --vision"):
        small_llm().chat([with_images(TALL)], GREEDY)
    with pytest.raises(ValueError, match="give load_model vision=True"):
        LLM(load_model(checkpoint), vision=True)
    with pytest.raises(ValueError, match="holds no vision tower"):
        LLM("tiny-m3", vision=True)


@pytest.mark.slow
def test_nothing_compiles_after_warmup(llm):
    llm.warmup()
    with compilations() as after:
        llm.chat([[with_images(text(300), photo(side, side))] for side in (56, 300, 400, 700)], GREEDY)
        llm.score([[with_images(TALL)]])
    assert not after


def test_the_server_takes_only_data_urls(llm, tmp_path):
    TALL.save(path := tmp_path / "tall.png")

    def post(url):
        body = {"messages": by_url(url), "max_tokens": 4, "temperature": 0, "logprobs": True}
        return client.post("/v1/chat/completions", json=body)

    (expected,) = llm.chat([with_images(TALL)], GREEDY)
    with TestClient(make_app(llm, Settings("m", None, 2**24, 8, request_memory=64))) as client:
        for url in str(path), path.as_uri(), "https://images.invalid/tall.png":
            assert post(url).status_code == 400 and "must be a data URL" in post(url).text
        assert "truncated" in post(data_url(encoded(TALL)[:999])).json()["error"]["message"]
        message = by_url(data_url(encoded(PIL.Image.new("L", WIDE.size))))[0]
        too_many = client.post("/v1/chat/completions", json={"messages": [message] * 40})
        assert too_many.json()["error"]["code"] == "context_length_exceeded"
        large = data_url(encoded(PIL.Image.new("RGBA", (2100, 2100))))
        # Decoded in their order, the damaged one would be met first.
        both = {"messages": by_url(data_url(encoded(TALL)[:999])) + by_url(large)}
        assert "the limit is 16, which --request-memory sets" in client.post("/v1/chat/completions", json=both).text
        response = post(data_url(encoded(TALL))).json()
    assert response["usage"]["prompt_tokens"] == expected.prompt_tokens
    logprobs = [entry["logprob"] for entry in response["choices"][0]["logprobs"]["content"]]
    np.testing.assert_allclose(logprobs, expected.logprobs, atol=1e-5)
