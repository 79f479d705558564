"""Parses replies in M3's format, in which `^` stands for NS."""

import itertools

from msa_jax.frontend.chat.reply import Reply, ReplyFormat, ReplyParser
from msa_jax.frontend.schemas.normal import tool_schemas
from tests.helpers.chats import NS


def new_parser(start, schemas=None, **form):
    schemas = schemas or {}
    return ReplyParser(ReplyFormat(start, dict(zip(schemas, tool_schemas(schemas.values()), strict=True)), **form))


def parse(text, start="undecided", cuts=(), **form):
    parser, edges = new_parser(start, **form), [0, *sorted(cuts), len(text)]
    pieces = [parser.feed(text[a:b]) for a, b in itertools.pairwise(edges)] + [parser.feed("", last=True)]
    texts, reasonings, found = zip(*pieces, strict=True)
    return Reply("".join(texts), "".join(reasonings), [call for some in found for call in some])


def parse_both_ways(text, start="undecided", **form):
    """Whole, and a character at a time."""
    text = text.replace("^", NS)
    whole = new_parser(start, **form).feed(text, last=True)
    assert parse(text, start, range(len(text)), **form) == whole
    return whole._replace(text=whole.text.replace(NS, "^"), reasoning=whole.reasoning.replace(NS, "^"))


def block(*invokes):
    return "^<tool_call>\n" + "".join(f'^<invoke name="f">{body}^</invoke>\n' for body in invokes) + "^</tool_call>"
