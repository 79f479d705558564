import pytest

from msa_jax import LLM
from tests.helpers.engines import fewer_programs
from tests.helpers.images import write_m3_with_tower


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """In the released layout, with M3's 16 blocks of 128."""
    return write_m3_with_tower(tmp_path_factory.mktemp("m3"), sparse=(0, 1), moe=(0, 1), shard_size="300KB")


@pytest.fixture(scope="session")
def llm(checkpoint):
    sizes = {"max_len": 2816, "num_pages": 60, "max_batch": 2, "chunk_size": 256}
    return fewer_programs(LLM(checkpoint, "float32", "float32", vision=True, **sizes), greedy_twins=False)
