import bz2
import contextlib
import copy
import errno
import gc
import gzip
import json
import tracemalloc

import pytest
from flax import nnx

from msa_jax import SamplingParams
from msa_jax.serving.jobs.inputs import survey
from msa_jax.serving.jobs.results import Results
from msa_jax.serving.jobs.run import run_job
from tests.helpers.engines import prompt, small_llm, small_model
from tests.helpers.job_lines import CLEAN, DEFAULTS, LINES


def essentials(records):
    return [(r["id"], r.get("token_ids"), r.get("text"), r.get("error"), r["job"]) for r in records]


def test_each_line_gets_what_generate_gives(job):
    text, chat, ids, empty, last = records = job()
    llm = small_llm()
    assert [record["id"] for record in records] == [LINES[0]["id"], 2, 3, 4, 0]
    (expected,) = llm.generate(LINES[0]["prompt"], DEFAULTS)
    assert (text["text"], text["token_ids"], text["finish_reason"]) == (expected.text, expected.token_ids, "length")
    assert chat["prompt_tokens"] == llm.chat(LINES[1]["messages"], DEFAULTS)[0].prompt_tokens
    samples = llm.generate(prompt(50), SamplingParams(3, 0.8, seed=0, n=2))
    assert [sample["token_ids"] for sample in ids["samples"]] == [sample.token_ids for sample in samples]
    assert (len(ids["logprobs"]), ids["metadata"]) == (3, {"gold": [1]})
    assert "empty" in empty["error"] and "error" not in last


@pytest.mark.parametrize(
    "content",
    ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\r"), CLEAN[:-1], CLEAN + "\n \t\n"],
    ids=["bom", "crlf", "cr", "no final newline", "blank lines"],
)
def test_files_as_people_save_them(job, content):
    clean = job()
    for saved in (content, gzip.compress(content.encode())):
        job.output.unlink()
        assert job(saved) == clean


def test_equal_lines_get_samples_of_their_own_however_the_job_is_cut_up(job):
    def samples(content, **options):
        return [tuple(record["token_ids"]) for record in job(content, defaults=SamplingParams(6, 2.0), **options)]

    line = '{"prompt": "a"}\n'
    whole = samples(line * 8)
    assert len(set(whole)) == 8
    job.output.write_text("".join(job.output.read_text().splitlines(keepends=True)[2:5]))
    assert samples(line * 8) == whole
    for content, options, expected in ((line * 8, {"shard": range(3, 8)}, whole[3:]), (f"\n{line}" * 8, {}, whole)):
        job.output.unlink()
        assert samples(content, **options) == expected
    job.output.unlink()
    assert len(set(samples('{"prompt": "a", "seed": 5}\n' * 3))) == 1


def test_ids_that_a_table_turned_into_floats(job):
    whole, floats, fraction = job('{"token_ids": [5, 6]}\n{"token_ids": [5.0, 6.0]}\n{"token_ids": [5.5]}\n')
    assert floats["token_ids"] == whole["token_ids"]
    assert "token 0 is 5.5" in fraction["error"]


def test_a_bad_line_spoils_only_itself(job):
    bad = {
        b'{"prompt": "cut': "not JSON",
        b'"text"': "must be a JSON object",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "a", "temprature": 1}': "did you mean 'temperature'",
        b'{"prompt": "a", "prompt": "b"}': "given twice",
        b'{"prompt": "a", "token_ids": [1]}': "it has prompt and token_ids",
        b'{"id": "\\ud800"}': "it has none",
        b'{"prompt": [1]}': "must be a string",
        b'{"messages": [1]}': "must be a list of messages",
        b'{"token_ids": [1, 9999]}': "token 1 is 9999",
        b'{"prompt": "a", "top_p": 2}': "top_p is 2",
        b'{"prompt": "a", "tools": []}': "tools goes with messages",
        b'{"prompt": "a", "id": [1]}': "id is [1]",
        b'{"prompt": "' + b"x" * 200 + b'"}': "the limit is 159",
        b'{"prompt": "' + b"x" * 5_000_000 + b'"}': "longer than",
        b'{"a": ' + b"[" * 100_000: "nested too deeply",
        b'{"messages": [{"role": "user", "content": ' + b"[" * 1200 + b"]" * 1200 + b"}]}": "nested too deeply",
        b'{"prompt": "a", "metadata": ' + b"[" * 1200 + b"]" * 1200 + b"}": "nested too deeply",
    }
    *failed, good = job(b"\n".join([*bad, b"", b'{"prompt": "fine"}']))
    for record, message in zip(failed, bad.values(), strict=True):
        assert message in record["error"]
    assert (good["id"], len(good["token_ids"])) == (len(bad) + 2, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "UTF-16"),
        (json.dumps(LINES, indent=1), "not JSON Lines"),
        ("\n", "empty"),
        (b"PAR1\x15\x04\n{\x15\x00PAR1", "Parquet file that cannot be read"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "gzip file that is damaged or cut short"),
        (bz2.compress(CLEAN.encode()), "its format is bzip2"),
        ("id,prompt\n1,Hello\n", "may be CSV"),
    ],
)
def test_a_file_of_another_kind_is_refused_whole(job, content, message):
    with pytest.raises(ValueError, match=message):
        job(content)
    assert not job.output.exists()


def test_every_record_is_strict_json(job):
    job('{"prompt": "a", "metadata": [NaN, {"x": -Infinity}], "logprobs": 1}')
    assert json.loads(job.output.read_text(), parse_constant=pytest.fail)["metadata"] == [None, {"x": None}]


def test_an_input_that_is_cut_while_the_model_loads_is_not_taken_for_whole(job):
    job.input.write_text(CLEAN)
    _, digest = survey(job.input)
    job.input.write_text(CLEAN[: CLEAN.index("\n") + 1])
    with contextlib.closing(Results(job.output, digest)) as results, pytest.raises(ValueError, match="changed while"):
        run_job(small_llm(), job.input, digest, results, DEFAULTS, lambda tokens: None)
    assert not job.output.exists()


def test_files_that_change_during_the_job_stop_it(job):
    line = json.dumps({"prompt": "a", "metadata": "x" * 20_000}) + "\n"
    with pytest.raises(ValueError, match=r"--input .* changed while the job ran"):
        job(line * 60, on_step=lambda tokens: job.input.write_text(line.replace("x", "y") * 60))
    assert "yy" not in job.output.read_text()
    job.output.unlink()
    with pytest.raises(ValueError, match=r"--output .* was changed or removed"):
        job(on_step=lambda tokens: job.output.unlink(missing_ok=True))


def test_a_job_cut_at_any_byte_resumes(job):
    llm, expected, whole = small_llm(), essentials(job()), job.output.read_bytes()
    newlines = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in {*range(0, len(whole), 97), *(at + shift for at in newlines for shift in (0, 1, 2, 9))}:
        job.output.write_bytes(whole[:cut] + b"\0" * (cut % 2))
        assert essentials(job(llm=llm)) == expected
        assert job.output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])


def test_a_full_disk_loses_nothing(job, monkeypatch):
    expected, real_open = essentials(job()), type(job.output).open
    job.output.unlink()

    def open_on_small_disk(path, mode="r", **options):
        file = real_open(path, mode, **options)
        if mode == "ab":
            real_write = file.write

            def write(data):
                if file.tell() >= 400:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return real_write(data[: 400 - file.tell()])

            file.write = write
        return file

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left on device; the same command"):
        patch.setattr(type(job.output), "open", open_on_small_disk)
        job()
    assert job.output.stat().st_size == 400
    assert essentials(job()) == expected


def test_results_of_another_job_are_never_mixed_in(job):
    job()
    job.output.write_bytes(before := job.output.read_bytes()[:-20])
    tuned = nnx.clone(small_model())
    tuned.norm.weight.set_value(tuned.norm.weight[...][::-1])
    retemplated = copy.deepcopy(small_llm().tokenizer)
    retemplated.chat_template = "New: " + retemplated.chat_template
    for message, changes in {
        "chat template": {"llm": small_llm(tokenizer=retemplated)},
        "another input": {"content": CLEAN.replace("last", "lost")},
        "another model": {"llm": small_llm(tuned)},
        "or dtype": {"llm": small_llm(kv_dtype="bfloat16")},
        "another shard": {"shard": range(2)},
        "other options": {"defaults": SamplingParams(max_tokens=4)},
    }.items():
        with pytest.raises(ValueError, match=message):
            job(**changes)
        assert job.output.read_bytes() == before


@pytest.mark.parametrize(
    "content", ["my notes", "my notes\n", '{"id": 1, "text": "mine"}', '{"line": 1, "job": "v9"}\n']
)
def test_a_file_that_is_not_a_jobs_output_is_left_alone(job, content):
    job.output.write_text(content)
    with pytest.raises(ValueError, match=r"is not a result of this job|is in format v9"):
        job()
    assert job.output.read_text() == content


def test_two_jobs_cannot_write_one_file(job):
    with contextlib.closing(Results(job.output, "")), pytest.raises(ValueError, match="another job"):
        job()


def test_memory_does_not_grow_with_the_file(tmp_path, request):
    """Each step ends in a collection, which empties Python's lists of free tuples. Freezing makes that quick."""
    request.addfinalizer(gc.unfreeze)
    llm = small_llm()

    def peak(count):
        source = tmp_path / f"{count}.jsonl"
        source.write_text(
            "".join(json.dumps({"token_ids": prompt(9, i), "metadata": "x" * 5000}) + "\n" for i in range(count))
        )
        gc.freeze()
        tracemalloc.start()
        digest = survey(source)[1]
        with contextlib.closing(Results(source.with_suffix(".out"), digest)) as results:
            run_job(llm, source, digest, results, SamplingParams(max_tokens=1), lambda tokens: gc.collect())
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert results.num_done == count
        return used

    peak(9)
    assert peak(1000) < peak(100) + 200_000
