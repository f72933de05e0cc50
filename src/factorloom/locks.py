"""One run at a time in a folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from factorloom.errors import InputError

_LOCK = ".factorloom-lock"
# Windows lets an open file be deleted only if it was opened as a temporary one.
_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_TEMPORARY", 0)


@contextmanager
def claim_folder(folder: Path, advice: str) -> Iterator[None]:
    """Make a folder, and refuse it to other runs meanwhile. If new and left empty, it is removed.

    The lock is the system's and ends with the process, so the file that a kill leaves bars nobody.
    """
    path = folder / _LOCK
    with ExitStack() as stack:
        try:
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            descriptor = os.open(path, _FLAGS, 0o666)
        except OSError as error:
            why = "it is a file" if os.path.isfile(folder) else error.strerror  # noqa: PTH113
            raise InputError(f"Cannot write to the folder {folder} ({why}). {advice}") from error
        stack.callback(os.close, descriptor)
        if not _lock(descriptor, path):
            raise InputError(f"Another run is still writing to {folder}. {advice}")
        stack.callback(path.unlink, missing_ok=True)
        yield


def _lock(descriptor: int, path: Path) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A run that ended just now has deleted the file, and a lock on that would bar nobody.
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except (BlockingIOError, PermissionError, FileNotFoundError):
        return False
    except OSError:
        return True  # Some cluster file systems have no locks, and must still be usable.


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
