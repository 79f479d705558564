"""The manual's examples run, but for those that follow a comment saying what they need.

They run as a user's would, on the default buckets. Most other tests of the engine cut those down to compile less.
"""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from benchmarks import report
from scripts import reference

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("checkpoints/**/README.md")]


def examples(page, language):
    blocks = re.findall(r"(<!-- needs .*? -->\n)?```(\w*)\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for needs, kind, code in blocks if kind == language and not needs]


def commands(page):
    """The lines of the shell examples that run `msa`, or write a file for it."""
    return [line for code in examples(page, "sh") for line in code.splitlines() if line.startswith(("msa ", "echo "))]


def cases(pages, slow):
    """The `slow` pages each compile a model or an engine anew, for features that have tests of their own."""
    return [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in slow)) for page in pages]


WITH_PYTHON = [page for page in PAGES if examples(page, "python")]


@pytest.mark.parametrize(
    "page", cases(WITH_PYTHON, {"chat.md", "engine.md", "from-vllm.md", "model.md", "speculation.md", "training.md"})
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page, "python")), {})


@pytest.mark.parametrize(
    "page", cases(filter(commands, PAGES), {"README.md", "batch-jobs.md", "engine.md", "parity.md"})
)
def test_the_commands_run(page, tmp_path, monkeypatch, msa):
    monkeypatch.chdir(tmp_path)
    for line in commands(page):
        if line.startswith("echo "):
            subprocess.run(line, shell=True, check=True)
        elif (arguments := shlex.split(line, comments=True)[1:]) != ["generate"]:  # cli/test_generate.py runs that one.
            status, _, errors = msa(*arguments)
            assert status == 0, errors


def test_the_plan_is_what_the_command_prints(msa):
    command, shown = examples(ROOT / "docs" / "sharding.md", "console")[0].split("\n", 1)
    assert msa(*command.split()[2:])[:2] == (0, shown)


def test_the_figures_are_what_the_report_writes():
    for page, text in report.pages(report.measured()).items():
        assert page.read_text() == text, "run python -m benchmarks.report"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], heading


def documented(page):
    """Every name on a reference page, alone and with each of its arguments."""
    found = set()
    for section in page.split("\n## ")[1:]:
        for indent, name, arguments in re.findall(r"^( *)- \**`(\w+)(.*)", section, re.MULTILINE):
            if not indent:
                owner = section.split()[0], name
            found |= {(*owner, name, argument) for argument in ["", *re.findall(r"[( ](\w+)(?=[,=)])", arguments)]}
    return found


def test_all_that_the_reference_names_exists():
    """Writing the page also fails on a public name with no docstring. A new name may wait for the next rewrite."""
    promised = documented(reference.PAGE.read_text())
    assert ("`msa_jax`", "LLM", "generate", "prompts") in promised
    assert promised - documented(reference.page()) == set()


@pytest.mark.slow
def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run python -m scripts.reference"
