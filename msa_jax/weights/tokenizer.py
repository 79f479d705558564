"""A checkpoint's tokenizer and chat template."""

from typing import Any

from msa_jax.weights.sources import Source, read_json, resolve

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def load_tokenizer(source: Source) -> Any | None:
    """The source's Transformers tokenizer, or None if it has none. No code from the checkpoint is run."""
    folder = resolve(source, TOKENIZER_FILES)
    if not any((folder / name).exists() for name in _VOCABULARIES):
        return None

    from transformers import AutoTokenizer, PreTrainedConfig

    try:
        # With a blank config the tokenizer depends on its own files alone, so it is the same after `msa convert`.
        tokenizer = AutoTokenizer.from_pretrained(folder, config=PreTrainedConfig(), trust_remote_code=False)
    except Exception as error:  # The tokenizers library reports a damaged file as a bare Exception.
        for path in (folder / name for name in TOKENIZER_FILES):
            if path.suffix == ".json" and path.exists():
                read_json(path)  # Names the file at fault, which Transformers does not.
        raise ValueError(f"the tokenizer in {folder} cannot be loaded: {' '.join(str(error).split())}") from error
    if isinstance(tokenizer.chat_template, str):
        # An editor's byte-order mark would otherwise open every prompt.
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer
