"""Atari games by name, and their reference scores."""

import csv
import difflib
import re
from pathlib import Path

import ale_py
import gymnasium as gym


def read_scores(name: str) -> list[dict[str, str]]:
    with (Path(__file__).parent / "scores" / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


gym.register_envs(ale_py)
GAMES = {spec.name.lower(): spec.name for spec in gym.registry.values() if spec.namespace == "ALE"}
RANDOM_AND_HUMAN = {row["game"]: (float(row["random"]), float(row["human"])) for row in read_scores("human_random.csv")}
ATARI_5 = {"BattleZone": 0.3820, "DoubleDunk": 0.0679, "NameThisGame": 0.3108, "Phoenix": 0.1241, "Qbert": 0.0805}
ATARI_26 = list(dict.fromkeys(row["game"] for row in read_scores("atari100k.csv")))  # Kaiser et al. 2020
SETS = {"atari5": list(ATARI_5), "atari26": ATARI_26, "atari57": list(RANDOM_AND_HUMAN)}


def atari_game(env_id: str) -> str | None:
    """Pong, for any id of Pong that the scripts take; None if the id is no Atari game's."""
    found = re.fullmatch(r"(?:ale_py:)?(?:ALE/(\w+)-v5|(\w+)(?:NoFrameskip|Deterministic)-v[04])", env_id)
    return found[1] or found[2] if found else None


def game_named(name: str) -> str | None:
    """MsPacman, for ms_pacman or Ms. Pac-Man."""
    return GAMES.get(re.sub(r"[\W_]", "", name).lower())


def suggest_game(name: str, otherwise: str) -> str:
    close = difflib.get_close_matches((atari_game(name) or name).lower(), [*GAMES, *SETS], n=1)
    return f"did you mean {GAMES.get(close[0], close[0])}?" if close else otherwise
