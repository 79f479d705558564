"""Images, and a small M3 with a tower and a tokenizer that has the image tokens."""

import base64
import io

import numpy as np
import PIL.Image

from tests.helpers.chats import IMAGE_TOKENS, m3_tokenizer
from tests.helpers.checkpoints import write_m3

TOWER = {"hidden_size": 160, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
"""Its heads have M3's 80 channels, of which RoPE leaves two alone."""


def write_m3_with_tower(folder, **changes):
    tokenizer = m3_tokenizer(IMAGE_TOKENS)
    placeholder = tokenizer.convert_tokens_to_ids(IMAGE_TOKENS[0])
    vision = {"vision_config": TOWER, "image_token_index": placeholder}
    write_m3(folder, vision=vision, vocab_size=len(tokenizer), **changes)
    tokenizer.save_pretrained(folder)
    return folder


def with_images(*parts, role="user"):
    """A message. What is not a string is an image, in Transformers' spelling."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": role, "content": content}


def by_url(url):
    """A chat of one image, in OpenAI's spelling."""
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def photo(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


WIDE, TALL = photo(336, 196), photo(112, 280, seed=1)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()
