import random

import pytest
from jsonschema import Draft202012Validator

from msa_jax.frontend.schemas.normal import answer_schema
from msa_jax.frontend.schemas.validation import Budget, TooMuchWork, Validator
from tests.helpers.schemas import RandomSchemas, chain


def error(given, value):
    schema = answer_schema(given)
    return Validator(schema, Budget()).error(value, schema.root)


def test_verdicts_are_those_of_plain_jsonschema():
    verdicts = []
    for seed in range(300):
        schemas = RandomSchemas(random.Random(seed), for_grammar=True)
        schema, value = schemas.whole()
        for each in (value, value | {next(iter(value)): schemas.any(1)[1]}, value | {"more": 1}):
            verdicts.append(error(schema, each) is None)
            assert verdicts[-1] == Draft202012Validator(schema).is_valid(each), seed
    assert 300 < sum(verdicts) < 600


def test_an_error_names_its_place():
    schema = {"properties": {"a": {"items": {"$ref": "#"}}, "n": {"maximum": 3}}}
    assert error(schema, {"a": [{}, {"n": 4}]}) == "at $.a[1].n, 4 is greater than the maximum of 3"


def test_a_multiple_is_taken_in_decimal():
    assert error({"multipleOf": 0.01}, 19.99) is None
    assert "not a multiple" in error({"multipleOf": 0.01}, 19.995)


def test_what_would_take_exponential_time_is_decided():
    """`$schema` would make jsonschema go back to its own keywords."""
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    assert "does not match" in error({"items": draft | {"pattern": "^(a+)+$"}}, ["a" * 100 + "b"])
    assert error({"patternProperties": {"^(a+)+$": {}}, "additionalProperties": False}, {"a" * 100 + "b": 1})
    assert error(chain(50, lambda following: {"allOf": [following, following]}), 1) is None


def test_work_is_bounded():
    with pytest.raises(TooMuchWork):
        error({"items": {"allOf": [{"minimum": 0}] * 1000}}, list(range(1000)))
