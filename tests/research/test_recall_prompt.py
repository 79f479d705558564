import hashlib
import re
import subprocess
import sys

import pytest

from msa_jax.research.prompts import CODE_DIGITS, recall_document, recall_prompt

FACT = re.compile(r"The code of ([A-Z]+) is (\d+)\. ")
QUESTION = re.compile(r"Quiz: the code of ([A-Z]+) is ")


def asked_fact(prompt):
    (name,) = QUESTION.findall(prompt)
    (fact,) = (fact for fact in FACT.finditer(prompt) if fact[1] == name)
    return fact


def test_a_prompt_has_its_length_and_holds_its_answer():
    for length in [*range(58, 400), 2048, 2079, 8192, 16384]:
        prompt, answer = recall_prompt(length, seed=length)
        assert len(prompt.encode("ascii")) == length
        assert prompt.endswith(f"Quiz: the code of {asked_fact(prompt)[1]} is ")
        assert asked_fact(prompt)[2] == answer


def test_prompts_never_change():
    assert recall_prompt(140, 0) == (
        "My aunt remembers the long road without a word. A fox watches the garden at dawn. "
        "The code of UQKWP is 30826278. Quiz: the code of UQKWP is ",
        "30826278",
    )
    assert hashlib.sha256(repr(recall_prompt(16384, 1)).encode()).hexdigest().startswith("f7a0ec38a72deead")


def test_the_fact_is_among_others_and_anywhere_before_the_last_16_blocks():
    prompts = [recall_prompt(16384, seed)[0] for seed in range(200)]
    ends = [asked_fact(prompt).end() for prompt in prompts]
    assert min(ends) < 1024 and 13312 < max(ends) <= 16384 - 2048
    assert all(len(FACT.findall(prompt)) == 51 for prompt in prompts)


def test_a_document_asks_for_each_fact_once_and_after_it():
    for length, density in [(68, 1), (512, 1), (512, 0.3), (16384, 0.5)]:
        text, offsets = recall_document(length, 0, density)
        facts = {fact[1]: fact for fact in FACT.finditer(text)}
        questions = list(QUESTION.finditer(text))
        assert len(text) == length
        assert offsets == [question.end() for question in questions]
        assert sorted(facts) == sorted(question[1] for question in questions)
        for question in questions:
            assert facts[question[1]].end() <= question.start()
            assert text[question.end() :][:CODE_DIGITS] == facts[question[1]][2]


def test_a_seed_has_up_to_64_bits():
    assert recall_prompt(100, 2**64 - 1) != recall_prompt(100, 0)
    with pytest.raises(ValueError, match="seed is 18446744073709551616; it must be an integer from 0 to"):
        recall_prompt(100, 2**64)


def test_documents_and_prompts_of_one_seed_share_no_fact():
    assert not set(FACT.findall(recall_prompt(4096, 0)[0])) & set(FACT.findall(recall_document(4096, 0, 1)[0]))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (recall_prompt, (57, 0), "length is 57; .* from 58"),
        (recall_prompt, (1e4, 0), "length is 10000.0; it must be an integer"),
        (recall_prompt, (100, -1), "seed is -1; .* from 0"),
        (recall_document, (100, 0, 2), "density is 2; .* at most 1"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_importing_the_package_is_enough_to_reach_it():
    code = "import msa_jax; print(msa_jax.research.recall_prompt(100, 0)[1], end='')"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == recall_prompt(100, 0)[1]
