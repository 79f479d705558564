import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from msa_jax.weights.writing import claimed_file, claimed_folder, locked


def test_writers_take_turns_even_if_each_removes_the_folder(tmp_path):
    folder, inside = tmp_path / "new" / "folder", []

    def write(number):
        with locked(folder):
            inside.append(number)
            time.sleep(0.001)
            assert inside == [number] and folder.is_dir()
            inside.clear()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(100)))
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_a_folder_that_goes_while_it_is_made_is_made_again_but_a_file_in_its_place_is_an_error(tmp_path):
    """`mkdir` finds the folder there, and then checks what it is."""
    gone_once = itertools.chain([False], itertools.repeat(True))
    with mock.patch.object(Path, "is_dir", side_effect=gone_once), locked(tmp_path):
        assert len(list(tmp_path.iterdir())) == 1
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError), locked(tmp_path / "file"):
        pass


def test_a_file_has_one_claim_by_any_name_and_a_device_needs_none(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "file")
    with claimed_file("a", tmp_path / "file"), pytest.raises(ValueError, match="another run"), claimed_file("b", link):
        pass
    with claimed_file("b", link), claimed_file("c", Path("/dev/null")), claimed_file("d", Path("/dev/null")):
        pass
    assert list(tmp_path.iterdir()) == [link]


@pytest.mark.parametrize(
    ("claim", "command"),
    [
        (claimed_folder, ["convert", "tiny-m3"]),
        (claimed_file, ["parity", "tiny-m3", "--json"]),
        (claimed_file, ["parity", "tiny-m3", "--record"]),
    ],
)
def test_a_command_is_refused_an_output_that_another_run_is_writing(msa, tmp_path, claim, command):
    with claim("it", tmp_path / "out"):
        status, _, errors = msa(*command, tmp_path / "out")
    assert status == 2 and "is being written by another run" in errors
    assert not list(tmp_path.iterdir())
