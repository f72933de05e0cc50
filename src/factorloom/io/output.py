"""Files and folders of results: written whole or not at all, by one run at a time."""

import glob
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from factorloom.errors import InputError, name_some

_STAGING = ".factorloom-partial-"
_ADVICE = "Choose another folder with -o."
_LOCK = ".factorloom-lock"
# Windows lets an open file be deleted only if it was opened as a temporary one.
_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_TEMPORARY", 0)


@contextmanager
def results_folder(
    path: Path,
    names: Collection[str],
    *,
    overwrite: bool = False,
    inputs: Iterable[Path | str | None] = (),
    work: Path | None = None,
) -> Iterator[Path]:
    """Claim and check a folder before any work, and yield a private place to write the results in.

    `names` are all the files that the command can write. When the block ends, the new ones take
    the place of the old together, and no other file is touched. If it fails, those already finished
    are kept, so save the model first. They never replace earlier results, nor bar the run that
    follows Ctrl-C or a full disk.
    `work` is a folder from which the command resumes, and stays only after a failure.
    """
    folder = path.expanduser()
    with claim_folder(folder, _ADVICE):
        _check(folder, names, overwrite, inputs)
        for left_by_a_kill in folder.glob(f"{_STAGING}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder))
        try:
            yield staging
            _check(folder, names, overwrite, ())
            _publish(staging, folder, names)
        except BaseException as error:
            will_be_repeated = isinstance(error, KeyboardInterrupt | OSError)
            if will_be_repeated and work and work.exists():
                error.add_note(f"The same command resumes from the work kept in {work}.")
            elif finished := _present(staging, names):
                place = folder
                if will_be_repeated or _present(folder, names):
                    place = Path(tempfile.mkdtemp(prefix="unfinished-", dir=folder))
                _publish(staging, place, finished)
                error.add_note(f"What was finished is kept in {place}: {name_some(finished)}.")
            raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        if work:
            shutil.rmtree(work, ignore_errors=True)


def _present(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if (folder / name).exists()]


def _check(
    folder: Path, names: Collection[str], overwrite: bool, inputs: Iterable[Path | str | None]
) -> None:
    earlier = _present(folder, names)
    sources = [Path(source) for source in inputs if source and Path(source).exists()]
    for result in (folder / name for name in earlier):
        if result.is_dir() or any(result.samefile(source) for source in sources):
            what = "a folder" if result.is_dir() else "an input"
            raise InputError(f"{result} is {what}, and a result would replace it. {_ADVICE}")
    if earlier and not overwrite:
        raise InputError(
            f"{folder} already holds {name_some(earlier, len(earlier))}. "
            "Choose another folder with -o, or add --overwrite to replace them."
        )


def _publish(staging: Path, folder: Path, names: Collection[str]) -> None:
    """Move all the old files out before any new one in, so that the two never mix."""
    replaced = Path(tempfile.mkdtemp(dir=staging))
    moves = [(folder / name, replaced / name) for name in _present(folder, names)]
    moves += [(staging / name, folder / name) for name in _present(staging, names)]
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if not source.exists():
                target.replace(source)
        raise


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


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place if the block succeeds."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"Cannot write {target}: it is a folder. Give a file name.")
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {target}: the folder {target.parent} does not exist.")
    # A killed process cannot tidy up, so the next write to the same place does.
    for stale in target.parent.glob(f".{glob.escape(target.name)}.{'?' * 8}.partial"):
        stale.unlink(missing_ok=True)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.touch()
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
