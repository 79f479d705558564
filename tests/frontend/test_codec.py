"""Text to ids and back, against `tokenizers` on the same `tokenizer.json`."""

import json
import random
from pydoc_data.topics import topics

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from msa_jax import ModelConfig, SamplingParams
from msa_jax.frontend.codec import Codec
from msa_jax.frontend.requests import Frontend
from msa_jax.weights import load_tokenizer, resolve
from msa_jax.weights.tokenizer import TOKENIZER_FILES

SPECIAL = ["<unk>", "<s>", "</s>", "<turn>"]
PARTS = [
    *("the", "Steps:", "Mix", "it's", "1.", "7", "2048", "3.14", "a", ".", ",", "é", "e\u0301", "\ufffd"),
    *(" ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n ", "\u00a0", "▁"),
    *("日本語", "世", "한국", "😀", "👩‍👩‍👧", "🇫🇷", "<|im_start|>", "<|im_end|>", "<", "<0x41>", *SPECIAL),
]
COUNTS = [300, pytest.param(10_000, marks=pytest.mark.slow)]


def write_tokenizer(folder, family):
    """Trains a small tokenizer, and names a class for it whose own rules differ from the file's."""
    rules = Tokenizer(models.BPE())
    if family == "byte-level":
        digits = pre_tokenizers.Digits(individual_digits=True)
        rules.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
        rules.decoder = decoders.ByteLevel()
        options = {"special_tokens": SPECIAL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        rules.pre_tokenizer = pre_tokenizers.Metaspace()
        options = {"special_tokens": SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]}
    corpus = [topics["types"].replace("\n", " ")[:9000], *["日本語世" * 3 + "\n\n"] * 50 * (family == "byte-level")]
    rules.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=600, show_progress=False, **options))
    if family == "sentencepiece":  # Llama 2's and Mistral's layout
        trained = json.loads(rules.to_str())["model"]
        merges = [tuple(pair) for pair in trained["merges"]]
        rules = Tokenizer(models.BPE(trained["vocab"], merges, unk_token="<unk>", byte_fallback=True))
        rules.add_special_tokens(SPECIAL)
        rules.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        rules.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        rules.decoder = decoders.Sequence(steps)
    rules.save(str(folder / "tokenizer.json"))
    kind = "GPT2Tokenizer" if family == "byte-level" else "LlamaTokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind, "eos_token": "</s>"}))
    return folder


def load(folder):
    rules = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return Codec(load_tokenizer(folder), rules.get_vocab_size() + 3), rules


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return load(write_tokenizer(tmp_path_factory.mktemp("sentencepiece"), "sentencepiece"))


HUB = [pytest.param(x, marks=pytest.mark.slow) for x in ("HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small")]


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", *HUB])
def pair(request, tmp_path_factory):
    if "/" in request.param:
        return load(resolve(request.param, TOKENIZER_FILES))
    return load(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param))


def random_text(rng):
    return "".join(rng.choices(PARTS, k=rng.choice([0, 1, 2, 5, 30])))


def encode(codec, text):
    return codec.encode(text, 10**6, "").tolist()


def streamed(stream, tokens):
    """The joined pieces, and how many tokens it took to stop, if it did."""
    text = ""
    for count, token in enumerate(tokens, 1):
        if stream.push(token):
            return text + stream.take(final=True), count
        text += stream.take()
    return text + stream.take(final=True), None


@pytest.mark.parametrize("count", COUNTS)
def test_the_ids_are_those_of_tokenizer_json(pair, count):
    codec, rules = pair
    rng = random.Random(0)
    for text in ["Steps:\n\n1. Mix", "", *(random_text(rng) for _ in range(count))]:
        if expected := rules.encode(text).ids:
            assert encode(codec, text) == expected, repr(text)
        else:
            with pytest.raises(ValueError, match="it is empty"):
                encode(codec, text)


def test_no_other_file_changes_the_ids_and_a_prompt_is_never_cut_or_padded(tmp_path):
    _, rules = load(write_tokenizer(tmp_path, "sentencepiece"))
    text = "<pad> the <new> <s>e" * 3
    expected = rules.encode(text).ids
    rules.enable_truncation(4)
    rules.enable_padding(length=99)
    rules.save(str(tmp_path / "tokenizer.json"))
    settings = {
        "add_bos_token": False,
        "add_eos_token": True,
        "split_special_tokens": True,
        "pad_token": "e",
        "unk_token": "<unk>",
        "eos_token": "<new>",
        "added_tokens_decoder": {"1": {"content": "<s>", "lstrip": True, "special": True}},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    codec, _ = load(tmp_path)
    assert encode(codec, text) == expected
    assert codec.eos_token_ids([7]) == (7,)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("skip", [True, False])
def test_a_completion_is_what_its_tokens_add_to_the_prompt(pair, skip, count):
    codec, rules = pair
    rng = random.Random(1)
    for _ in range(count):
        tokens = rules.encode(random_text(rng)).ids
        cut = rng.randint(0, len(tokens))
        text = codec.stream(tokens[:cut], skip_special_tokens=skip).finish(tokens[cut:])
        whole = rules.decode(tokens, skip)
        prompt = rules.decode(tokens[:cut], skip)
        if not prompt.endswith("\ufffd"):
            assert prompt + text == whole
        elif "\ufffd" not in whole:  # A character that the prompt leaves unfinished belongs to the completion.
            starts = (rules.decode(tokens[:end], skip).removesuffix("\ufffd") for end in range(cut, -1, -1))
            assert max(filter(whole.startswith, starts), key=len) + text == whole


@pytest.mark.parametrize("count", COUNTS)
def test_the_pieces_of_any_tokens_join_up_to_the_whole(pair, count):
    codec, rules = pair
    rng = random.Random(2)
    strays = rules.encode("日本語😀é한\ufffd", add_special_tokens=False).ids
    for _ in range(count):
        tokens = rng.choices(rng.choice([range(codec.vocab_size), range(260), strays]), k=rng.randint(1, 70))
        cut = rng.randint(0, len(tokens))
        whole = codec.stream(tokens[:cut]).finish(tokens[cut:])
        assert streamed(codec.stream(tokens[:cut]), tokens[cut:]) == (whole, None)
        if isinstance(rules.decoder, decoders.ByteLevel):
            assert codec.stream([]).finish(tokens) == rules.decode(tokens)
        if stop := whole[rng.randint(0, len(whole)) :][:3]:
            assert streamed(codec.stream(tokens[:cut], [stop]), tokens[cut:])[0] == whole[: whole.index(stop)]


def test_a_first_space_is_kept_and_can_begin_a_stop_string(sentencepiece):
    codec, rules = sentencepiece
    prompt, tokens = rules.encode("of").ids + [3] * 20, rules.encode("the type", add_special_tokens=False).ids
    assert codec.stream(prompt).finish(tokens) == " the type"
    assert streamed(codec.stream(prompt, [" the"]), tokens) == ("", 1)


@pytest.mark.parametrize("answer", [" yes", "yes", "  the type", " "])
@pytest.mark.parametrize("prompt", ["", "<turn>", "of"])
def test_an_answer_under_a_grammar_keeps_every_space(sentencepiece, prompt, answer):
    codec, _ = sentencepiece
    config = ModelConfig(vocab_size=codec.vocab_size)
    frontend = Frontend(config, codec, 99, "max_len", True, {}, 0, None)
    (request,) = frontend.requests(prompt, SamplingParams(structured_outputs={"choice": [answer]}))

    def last_allowed():
        return int(np.flatnonzero(np.unpackbits(request.guide.mask().view(np.uint8), bitorder="little"))[-1])

    while (token := last_allowed()) not in request.stop_ids:
        request.tokens.append(token)
        request.guide.push(token)
        request.text.push(token)
    request.finish_reason = "stop"
    assert frontend.completion(request).text == answer


def test_a_stray_byte_spoils_no_character_before_it(sentencepiece):
    codec, rules = sentencepiece
    tokens = rules.encode("\n😀😀").ids
    assert codec.stream([]).finish(tokens[:-3]) == "\n😀\ufffd"


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [("<turn>", "ab\n", 4), ("\n<turn>", "ab", 4), ("b\n<turn>c", "a", 5), ("\nd", None, None)],
)
def test_a_stop_string_may_hold_a_special_token(sentencepiece, skip, stop, text, count):
    codec, rules = sentencepiece
    tokens = [rules.token_to_id(piece) for piece in ("a", "b", "<0x0A>", "<turn>", "c", "</s>")]
    stream = codec.stream([1], [stop], skip_special_tokens=skip, stop_ids={2})
    assert streamed(stream, tokens) == (text or ("ab\nc" if skip else "ab\n<turn>c"), count)


def test_a_part_of_a_skipped_tokens_spelling_is_no_stop(sentencepiece):
    codec, rules = sentencepiece
    assert streamed(codec.stream([1], ["turn"]), [3, rules.token_to_id("a")]) == ("a", None)


@pytest.mark.parametrize("piece", ["<turn>", "<0xFF>", "<0xE6>", "▁", "past the vocabulary"])
def test_the_work_for_a_token_does_not_grow(sentencepiece, monkeypatch, piece):
    codec, rules = sentencepiece
    lengths, decode = [], codec._vocabulary.decode
    monkeypatch.setattr(codec._vocabulary, "decode", lambda tokens: lengths.append(len(tokens)) or decode(tokens))
    prompt, word = rules.encode("of").ids, rules.token_to_id("▁the")
    tokens = [rules.token_to_id(piece) or codec.vocab_size - 1] * 3000 + [word]
    assert "of" + codec.stream(prompt, ["never"]).finish(tokens) == rules.decode(prompt + tokens)
    assert max(lengths) < 32


def test_both_the_configs_and_the_tokenizers_end_count(sentencepiece):
    codec, _ = sentencepiece
    assert codec.eos_token_ids([3]) == (3, 2)
    assert codec.eos_token_ids([2]) == (2,)


def test_a_tokenizer_may_be_a_slow_one_or_absent_but_not_a_name():
    codec = Codec(transformers.ByT5Tokenizer(), 384)
    assert codec.stream([]).finish(encode(codec, "a b")) == "a b"
    assert Codec(None, 9).stream([1]).finish([2]) == ""
    with pytest.raises(ValueError, match="tokenizer is 'gpt2'; it must be a loaded Transformers tokenizer"):
        Codec("gpt2", 9)
