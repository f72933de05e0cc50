"""A command's folder of results, whose files are replaced together or not at all."""

import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from factorloom.errors import InputError, name_some

_STAGING = ".factorloom-partial-"
_WORK = ".factorloom-work"


@contextmanager
def results_folder(
    path: str | PathLike[str],
    names: Collection[str],
    *,
    overwrite: bool = False,
    inputs: Iterable[str | PathLike[str] | None] = (),
    resumable: bool = False,
) -> Iterator[Path]:
    """Check a folder before any work, and yield a private place to write the results in.

    `names` are all the files that the command can write. When the block ends, the new ones take
    the place of the old together, and no other file is touched. If it fails, the files already
    finished are kept, beside any earlier results and never in their place. So save the model first.
    A `resumable` command keeps none after Ctrl-C or a full disk, as they would bar its next run.
    """
    folder = Path(path).expanduser()
    is_new = not folder.exists()
    _check(folder, names, overwrite, inputs)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for left_by_a_kill in folder.glob(f"{_STAGING}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder))
    except OSError as error:
        raise InputError(
            f"Cannot write to the folder {folder} ({error.strerror}). Choose another with -o."
        ) from error
    try:
        yield staging
        _check(folder, names, overwrite, ())
        _publish(staging, folder, names)
    except BaseException as error:
        will_resume = resumable and isinstance(error, KeyboardInterrupt | OSError)
        if not will_resume and (finished := _present(staging, names)):
            place = folder
            if _present(folder, names):
                place = Path(tempfile.mkdtemp(prefix="unfinished-", dir=folder))
            _publish(staging, place, finished)
            error.add_note(f"What was finished is kept in {place}: {name_some(finished)}.")
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # Succeeds only where nothing was written.


@contextmanager
def work_folder(results: Path, elsewhere: Path | None = None) -> Iterator[Path]:
    """Name a folder for a command's unfinished work, which stays only if the command fails."""
    results = results.expanduser().resolve()
    folder, is_new = results / _WORK, not results.exists()
    if elsewhere is not None:
        folder = elsewhere.expanduser() / f"{_WORK}-{zlib.crc32(bytes(results)):08x}"
    try:
        yield folder
    except BaseException as error:
        with suppress(OSError):
            folder.rmdir()  # Succeeds only where nothing was finished.
        if is_new:
            with suppress(OSError):
                results.rmdir()
        if folder.exists() and isinstance(error, OSError):
            error.add_note(f"The same command resumes from the work kept in {folder}.")
        raise
    shutil.rmtree(folder, ignore_errors=True)


def _present(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if (folder / name).exists()]


def _check(
    folder: Path,
    names: Collection[str],
    overwrite: bool,
    inputs: Iterable[str | PathLike[str] | None],
) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give -o a folder for the results.")
    earlier = _present(folder, names)
    sources = [Path(source) for source in inputs if source and Path(source).exists()]
    for result in (folder / name for name in earlier):
        if result.is_dir() or any(result.samefile(source) for source in sources):
            what = "a folder" if result.is_dir() else "an input"
            raise InputError(
                f"{result} is {what}, and a result would replace it. Choose another folder with -o."
            )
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
    done = []
    try:
        for source, target in moves:
            source.replace(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise
