"""Atari games by name, and their reference scores."""

import csv
import re
from pathlib import Path


def read_scores(name: str) -> list[dict[str, str]]:
    with (Path(__file__).parent / "scores" / name).open(newline="") as file:
        return list(csv.DictReader(file))


RANDOM_AND_HUMAN = {row["game"]: (float(row["random"]), float(row["human"])) for row in read_scores("human_random.csv")}
ATARI_5 = {"BattleZone": 0.3820, "DoubleDunk": 0.0679, "NameThisGame": 0.3108, "Phoenix": 0.1241, "Qbert": 0.0805}
SETS = {"atari5": list(ATARI_5), "atari57": list(RANDOM_AND_HUMAN)}


def atari_game(env_id: str) -> str | None:
    """Pong, for any id of Pong; None if the id is no Atari game's."""
    found = re.fullmatch(r"(?:ale_py:)?(?:ALE/(\w+)-v5|(\w+)(?:NoFrameskip|Deterministic)-v[04])", env_id)
    return found[1] or found[2] if found else None
