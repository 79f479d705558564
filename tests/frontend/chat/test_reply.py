import pytest
from hypothesis import given
from hypothesis import strategies as st

from msa_jax.frontend.chat import calls, reply
from msa_jax.frontend.chat.calls import ToolCall
from msa_jax.frontend.chat.reply import COMMON_TAGS, Reply
from tests.helpers.chats import ADDED, CLOSE, END_THINK, NS, SPECIAL, THINK, m3_tokenizer
from tests.helpers.properties import seeded
from tests.helpers.replies import block, new_parser, parse, parse_both_ways

SEEDED = seeded(200)


CALL = ToolCall("f", {"a": "1"})
A = "^<a>1^</a>"


@pytest.mark.parametrize(
    ("start", "text", "expected"),
    [
        ("undecided", "plain <mm", ("plain <mm", "", [])),
        ("undecided", "<mm:think>r</mm:think>a", ("a", "r", [])),
        ("undecided", "</mm:think>a</mm:think>b", ("a</mm:think>b", "", [])),
        ("undecided", "a<mm:think>r</mm:think>b", ("a<mm:think>r</mm:think>b", "", [])),
        ("undecided", "<mm:think>r</mm:th", ("", "r</mm:th", [])),
        ("reasoning", "r</mm:think>a <mm:think> b", ("a <mm:think> b", "r", [])),
        ("undecided", "\n<mm:think>r</mm:think></mm:think> a", (" a", "r", [])),
        ("reasoning", "<mm:think>r</mm:think><mm:think>a", ("<mm:think>a", "r", [])),
        ("answer", "Write <mm:think> first", ("Write <mm:think> first", "", [])),
        ("reasoning", "</mm:think>a", ("a", "", [])),
        ("answer", "a", ("a", "", [])),
        ("answer", "a" + block(A, A) + "b" + block(A), ("ab", "", [CALL] * 3)),
        ("answer", block(""), ("", "", [ToolCall("f", {})])),
        ("reasoning", "r" + block(A), ("", "r", [CALL])),
        ("reasoning", "r" + block(A) + "</mm:think>a", ("a", "r" + block(A), [])),
        ("answer", "^<tool_call>^<invoke name='f'>\n ^ <a>1^</a>\n^</invoke>^</tool_call>", ("", "", [CALL])),
        ("answer", "^<tool_call><invoke name=f><a>1^</a></invoke>\n", ("", "", [CALL])),
        ("answer", block(A, A)[:-30], ('\n^<invoke name="f">^<a>', "", [CALL])),
    ],
)
def test_reasoning_answer_and_calls(start, text, expected):
    assert parse_both_ways(text, start) == expected


@pytest.mark.parametrize(
    "text",
    [
        block(),
        block("^<a>1^</b>"),
        block("^<a>1^<b>2^</b>"),
        block("stray" + A),
        block("^<a>" * 70 + "^</a>" * 70),
        block(A).replace("invoke name", "call name"),
        *(block(A)[:cut] for cut in range(1, block(A).index("^</invoke>") + 10)),
    ],
)
def test_markup_that_is_malformed_or_cut_off_comes_back_as_text(text):
    assert parse_both_ways("Hm. " + text) == ("Hm. " + text, "", [])


def test_calls_and_tags_can_be_left_as_text():
    assert parse_both_ways(block(A), find_calls=False) == (block(A), "", [])
    answer = f'"{THINK}{block(A)}"'
    assert parse_both_ways(answer, verbatim=True) == (answer, "", [])
    assert parse_both_ways(f"{THINK}r{END_THINK}{answer}", verbatim=True) == (answer, "r", [])
    assert parse_both_ways(END_THINK, "answer", verbatim=True) == (END_THINK, "", [])


TOOLS = {"f": {"properties": {"a": {"type": "string"}, "n": {"type": "array", "items": {"type": "integer"}}}}}
WHOLE = block("^<a>x^</a>^<n>^<item>1^</item>^</n>")


@pytest.mark.parametrize(
    ("right", "slip"),
    [
        *(
            (f"^<{tag}", f"^{tag}")
            for tag in ("invoke", "a>", "/a>", "n>", "item>", "/n>", "/invoke", "tool_c", "/tool_c")
        ),
        *((f"^<{tag}", f"<{tag}") for tag in ("invoke", "a>", "/a>", "n>", "item>", "/item", "/invoke", "tool_c")),
        *((f"{tag}>", tag) for tag in ('"f"', "/a", "/invoke")),
        *((tag, "") for tag in ("^<tool_call>\n", "^<a>", "^<item>", "^</invoke>", "^</tool_call>")),
        ("^<a>", "^"),
        ("^<a>x^</a>", '^<parameter name="a">x^</parameter>'),
        (WHOLE, "^" + WHOLE.replace("^", "")),
    ],
)
def test_a_slip_with_one_reading_is_mended(right, slip):
    assert right in WHOLE
    expected = ("So.", "", [ToolCall("f", {"a": "x", "n": [1]})])
    assert parse_both_ways("So." + WHOLE.replace(right, slip), schemas=TOOLS) == expected


@pytest.mark.parametrize(
    "text",
    [
        block("^<n>^<item>ann^</name>^<item>bo^</item>^</n>"),
        block("^<a>ann^</name>^<a>bo^</a>"),
        block("^<a>x^<b>y^</b>^</a>"),
        block("^<a>x^y^</a>"),
        block("^<a>x"),
        block("^<a>x^</b>", A),
        block("^n>^<item>one^</item>^</n>"),
        WHOLE.replace('<invoke name="f"', 'invoke name="g"'),
        "The marker is ^, as in ^<a>.",
    ],
)
def test_no_call_holds_markup_and_none_is_guessed(text):
    assert parse_both_ways(text, schemas=TOOLS) == (text, "", [])


def test_a_call_of_another_tool_than_the_required_one_is_dropped():
    text = block(A, A).replace('"f"', '"g"', 1)
    assert parse_both_ways(text, only_tools=("f",)) == ("", "", [CALL])


def test_a_tag_at_the_start_of_a_continued_answer_is_text():
    assert parse_both_ways(f"{THINK} opens it", "answer", continued=True) == (f"{THINK} opens it", "", [])


def test_another_models_reasoning():
    form = {"think_tags": COMMON_TAGS, "find_calls": False}
    assert parse_both_ways("<think>r</think>\n\n  a", **form) == ("  a", "r", [])
    assert parse_both_ways("\na", **form) == ("\na", "", [])


def joined(parts):
    return st.lists(st.sampled_from(parts) | st.text(max_size=3), max_size=12).map("".join)


TEXTS = joined([*SPECIAL, *ADDED, "<", "&amp;", "&", "\n", " ", "</a>", "<item>", "null", "5", NS[:-1]])
KEYS = st.sampled_from(["a", "b", "item", "invoke", "tool_call", "filename", "-A", "two words", "名", "a<b", "&"])
SCALARS = st.one_of(
    TEXTS.map(lambda text: ({"type": "string"}, text)),
    st.integers().map(lambda number: ({"type": "integer"}, number)),
    st.floats(allow_nan=False, allow_infinity=False).map(lambda number: ({"type": "number"}, number)),
    st.booleans().map(lambda truth: ({"type": "boolean"}, truth)),
)


def objects(members):
    return st.dictionaries(KEYS, members, max_size=4).map(
        lambda pairs: (
            {"type": "object", "properties": {key: schema for key, (schema, _) in pairs.items()}},
            {key: value for key, (_, value) in pairs.items()},
        )
    )


def arrays(members):
    return st.lists(members | st.just(({"type": "null"}, None)), max_size=3).map(
        lambda pairs: ({"type": "array", "prefixItems": [schema for schema, _ in pairs]}, [value for _, value in pairs])
    )


ARGUMENTS = objects(st.recursive(SCALARS, lambda inner: objects(inner) | arrays(inner), max_leaves=6))
CUTS = st.lists(st.integers(0, 600), max_size=40)


@SEEDED
@given(st.lists(ARGUMENTS.filter(lambda pair: NS not in repr(pair)), min_size=1, max_size=3), CUTS)
def test_a_rendered_call_comes_back_equal(pairs, cuts):
    """Nothing is escaped, so the one thing that a value cannot hold is NS."""
    expected = [ToolCall(f"f{index}", arguments) for index, (_, arguments) in enumerate(pairs)]
    message = {"role": "assistant", "content": "So:", "reasoning_content": "Hm"}
    message["tool_calls"] = [{"function": vars(call)} for call in expected]
    rendered = m3_tokenizer().apply_chat_template([message], tokenize=False)
    text = rendered.split("ai\n", 1)[1].removesuffix(CLOSE + "\n")
    schemas = {f"f{index}": schema for index, (schema, _) in enumerate(pairs)}
    for pieces in ((), cuts, range(len(text))):
        assert repr(parse(text, cuts=pieces, schemas=schemas)) == repr(Reply("So:", "Hm", expected))


TAGS = ["<tool_call>", "</tool_call>", '<invoke name="f">', "</invoke>", "<a>", "</a>", "<item>", "</item>", "<", ">"]
NOISE = [*TAGS, *(NS + tag for tag in TAGS), NS, NS[:5], THINK, END_THINK, "\n", "1", "[", block(A).replace("^", NS)]
SCHEMAS = {"f": {"properties": {"a": {"type": ["array", "integer"], "items": {"$ref": "#/properties/a"}}}}}


@SEEDED
@given(joined(NOISE), st.sampled_from(["undecided", "reasoning", "answer"]), st.booleans(), CUTS)
def test_any_text_parses_the_same_however_it_is_cut(text, start, verbatim, cuts):
    form = {"schemas": SCHEMAS, "verbatim": verbatim}
    whole = new_parser(start, **form).feed(text, last=True)
    assert parse(text, start, cuts, **form) == parse(text, start, range(len(text)), **form) == whole
    if start != "reasoning" and not whole.tool_calls and "mm:think" not in text:
        assert whole.text == text
    assert NS not in repr(whole.tool_calls)
    unsplit = parse(text, start, cuts, split=False, **form)
    assert unsplit.reasoning + unsplit.text == text


@pytest.mark.parametrize(
    "opening", ["", THINK, THINK + "^<tool_call>", "^<tool_call>", "^<tool_call>^<invoke name=f>^<a>"]
)
@pytest.mark.parametrize(
    "unit", [" ", "<", "^", "^<a>", "^<item>1^</item>", "^<tool_call>", "</mm:th", "^<invoke name=f>^</invoke>"]
)
def test_work_is_linear(opening, unit, monkeypatch):
    """Counts the characters that the parser's two stages are given: none is handed to either more than a few times."""
    seen = []
    for owner, name in [(reply.ReplyParser, "_scan"), (calls.Block, "read")]:
        method = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda self, text, *rest, m=method: seen.append(len(text)) or m(self, text, *rest)
        )
    text = (opening + unit * 300).replace("^", NS)
    parse(text, cuts=range(0, len(text), 8), schemas=SCHEMAS)
    assert sum(seen) < 8 * len(text)
