import pytest

from msa_jax.frontend.grammar.rules import choice_grammar, json_grammar
from msa_jax.frontend.grammar.trial import Trials
from msa_jax.frontend.schemas.normal import answer_schema


def test_a_grammar_that_takes_too_long_is_refused_and_the_next_is_served():
    trials = Trials()
    overlapping = {"type": "string", "maxLength": 100, "allOf": [{"pattern": f"a.{{{gap}}}b"} for gap in range(30)]}
    for schema in (overlapping, {"patternProperties": {f"^a{index}$": {} for index in range(3000)}}):
        with pytest.raises(ValueError, match=r"compiling it takes more than 0\.5 s of processor time or 512 MiB"):
            trials.check(json_grammar(answer_schema(schema)))
        trials.check(choice_grammar(["yes", "no"]))
