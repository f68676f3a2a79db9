"""usage: atari-baselines SCRIPT [FLAGS]    train; SCRIPT --help lists the flags
       atari-baselines copy SCRIPT DIR   write a copy of the script and common/ to edit
       atari-baselines grid [FLAGS]      run variants x games x seeds, here or on Slurm
       atari-baselines report RUNS       write tables and figures from run folders

SCRIPT is one of: dqn_per_nstep, a2c_atari, adqn_async, a3c_async, ppo_atari, rainbow_atari
"""

import os
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).parent
SCRIPTS = ("dqn_per_nstep", "a2c_atari", "adqn_async", "a3c_async", "ppo_atari", "rainbow_atari")
GRID = ("atari-baselines", "grid")


def refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def find(name: str) -> Path:
    if name.removesuffix(".py") not in SCRIPTS:
        refuse(f"{name!r} is not a script; choose from {', '.join(SCRIPTS)}")
    return (HERE / name).with_suffix(".py")


def copy(script: Path, folder: Path) -> None:
    """A common/ that is already there is shared if it is still as shipped. Nothing is overwritten."""
    files = {source: folder / source.relative_to(HERE) for source in (script, *(HERE / "common").rglob("*.py"))}
    try:
        for source, destination in files.items():
            if destination.exists() and destination.read_bytes() != source.read_bytes():
                refuse(f"{destination} exists and differs; copy to another folder")
        for source, destination in files.items():
            if not destination.exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, destination)
    except OSError as error:
        refuse(f"cannot copy to {folder}: {error.strerror}")
    copied = str(files[script])
    variants = ["--variant", "mine", shlex.quote(copied), "--variant", "original", shlex.quote(str(script))]
    print(f"Copied. Run it with:\n  {shlex.join([sys.executable, copied])}")
    print(f"Compare it with the original over games and seeds:\n  {shlex.join([*GRID, *variants, '--games', 'Pong'])}")


def main() -> None:
    match sys.argv[1:]:
        case [] | ["-h" | "--help"] | ["copy", "-h" | "--help"]:
            print(__doc__)
        case ["copy", name, folder]:
            copy(find(name), Path(folder))
        case ["copy", *_]:
            refuse("copy takes a script and a folder, as in: atari-baselines copy dqn_per_nstep my-paper")
        case ["grid" | "report" as name, *flags]:
            sys.path.insert(0, str(HERE))
            sys.argv[1:] = flags
            runpy.run_module(f"benchmark.{name}", run_name="__main__")
        case [name, *flags]:
            os.execv(sys.executable, [sys.executable, str(find(name)), *flags])
