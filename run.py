"""Set up a private environment, then run the demo, the tests or the linters in it."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent

PYTEST = ["pytest", "--numprocesses=2"]
# Each task: its environment, what pip installs there, then the modules to run. Extra arguments go
# to the last one. On Python 3.11 the scverse extra holds pandas at 2, so test-core does without it.
TASKS = {
    "demo": (".venv", ".", [["factorloom", "demo"]]),
    "test": (".venv", ".[test]", [[*PYTEST, "--require-extras"]]),
    "test-core": (".venv-core", ".[test-core]", [PYTEST]),
    "lint": (".venv", ".[test]", [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]]),
}


def run_module(environment: Path, *arguments: str) -> None:
    python = environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(environment, with_pip=True)
    if status := subprocess.call([python, "-m", *arguments], cwd=ROOT):
        sys.exit(status)


def install(environment: Path, requirement: str) -> None:
    """Install the project, unless this pyproject.toml has been installed already."""
    stamp = environment / f"installed{requirement}"
    wanted = (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing {requirement} into {environment} ...", file=sys.stderr)
    run_module(environment, "pip", "install", "--quiet", "--editable", requirement)
    stamp.write_bytes(wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    chosen = parser.parse_args()
    name, requirement, (*first, last) = TASKS[chosen.task]
    install(ROOT / name, requirement)
    for command in [*first, last + chosen.arguments]:
        run_module(ROOT / name, *command)


if __name__ == "__main__":
    main()
