"""Writing into a folder so that neither a second writer, a kill nor a full disk does harm."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import filelock


def locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Makes `folder`, and waits until no other save is writing into it."""
    return _holding(filelock.FileLock(folder / ".msa_jax.lock"))


def claimed_folder(name: str, folder: Path) -> contextlib.AbstractContextManager[None]:
    """Makes `folder`, and keeps it for one run, from its start to its last write. Errors call it `name`."""
    if folder.is_file():
        raise ValueError(f"{name} '{folder}' is a file; it must be a folder")
    return _claiming(f"{name} '{folder}'", folder / ".msa_jax.claim")


def claimed_file(name: str, file: Path | None) -> contextlib.AbstractContextManager[None]:
    """The same for a file, which is not made. None, a pipe and a device need no claim."""
    if file is None or (file.exists() and not file.resolve().is_file()):
        return contextlib.nullcontext()
    target = file.resolve()
    return _claiming(f"{name} '{file}'", target.with_name(f".{target.name}.claim"))


@contextlib.contextmanager
def _claiming(what: str, lock_file: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_holding(filelock.FileLock(lock_file, blocking=False)))
        except filelock.Timeout:
            raise ValueError(f"{what} is being written by another run") from None
        yield


@contextlib.contextmanager
def _holding(lock: filelock.BaseFileLock) -> Iterator[None]:
    """Leaves no lock file, and none of the folders that were made for it if they stay empty."""
    file = Path(lock.lock_file)
    made = [folder for folder in file.parents if not folder.exists()]
    try:
        _acquire(lock)
        yield
    finally:
        if lock.is_locked:
            file.unlink(missing_ok=True)  # Before the release, so that whoever waits takes a new file.
            lock.release()
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()


def _acquire(lock: filelock.BaseFileLock) -> None:
    """The last holder may remove the folder at any moment, which gives either error. A lasting one is raised."""
    for tries_left in reversed(range(100)):
        try:
            Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            return
        except (FileExistsError, FileNotFoundError):
            if not tries_left:
                raise


def write_atomically(path: Path, content: bytes, *, replace: bool = True) -> None:
    """Afterwards `path` holds either all of `content`, on the disk, or what it held before.

    Without `replace`, a file that is already there is an error.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if not replace and path.exists():
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
    # The rename must reach the disk before whatever the old content pointed to is deleted. Not every file system can.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        descriptor = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        os.fsync(descriptor)
