import pytest

from msa_jax.frontend.schemas.normal import MAX_DEPTH, answer_schema, tool_schemas
from tests.helpers.schemas import chain

LINKS = {
    "items": lambda following: {"items": following},
    "allOf": lambda following: {"allOf": [following]},
    "anyOf": lambda following: {"anyOf": [following, {"type": "null"}]},
    "properties": lambda following: {"properties": {"a": following}},
}


@pytest.mark.parametrize("normal_form", [answer_schema, lambda schema: tool_schemas([schema])], ids=["answer", "tool"])
@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_depth_counts_through_references(normal_form, link):
    normal_form(chain(MAX_DEPTH // 2 - 1, link))
    long = chain(1200, link)
    # Met from its far end, no part of the chain is new for long.
    backwards = {"anyOf": [{"$ref": f"#/$defs/{index}"} for index in range(1200, -1, -1)], "$defs": long["$defs"]}
    for schema in (chain(MAX_DEPTH // 2, link), long, backwards):
        with pytest.raises(ValueError, match="nested more than 256 deep, counting through its references"):
            normal_form(schema)


def test_the_tools_share_one_limit_on_subschemas():
    wide = {"anyOf": [{}] * 20_000}
    with pytest.raises(ValueError, match="tool 1: there are more than 30000 subschemas in all"):
        tool_schemas([wide, wide])


@pytest.mark.parametrize("reference", ["#/shapes/a~1b%20c/0", "#here", "inner.json", "inner.json#/items", "#"])
def test_a_reference_is_found_within_the_schema(reference):
    inner = {"$id": "inner.json", "const": "inner.json", "items": {"const": "inner.json#/items"}}
    shapes = {"a/b c": [{"const": "#/shapes/a~1b%20c/0"}], "d": {"$anchor": "here", "const": "#here"}, "e": inner}
    schema = answer_schema({"$id": "schemas/root.json", "$ref": reference, "const": "#", "shapes": shapes})
    assert schema.referent(schema.root["$ref"])["const"] == reference


def test_earlier_drafts_are_rewritten_and_annotations_go():
    given = {"$schema": "http://json-schema.org/draft-04/schema#", "title": "T", "x-guidance": {"lenient": True}}
    given |= {"minimum": 1, "exclusiveMinimum": True, "dependencies": {"a": ["b"]}, "type": "number", "enum": None}
    expected = {"exclusiveMinimum": 1, "dependentSchemas": {"a": {"required": ["b"]}}, "type": ["number"]}
    assert answer_schema(given).root == expected


@pytest.mark.parametrize("nonsense", [{"$ref": "other.json"}, {"required": True}, {"type": "HashMap"}, {"not": 3}])
def test_what_makes_no_sense_is_refused_for_an_answer_and_left_out_for_a_tool(nonsense):
    assert tool_schemas([nonsense])[0].root == {}
    with pytest.raises(ValueError, match="the schema's"):
        answer_schema(nonsense)
