"""A variant's paragraph for a paper's method section."""

from collections.abc import Iterable

from benchmark.collect import Variant

ALGORITHMS = {
    "dqn_per_nstep": "DQN",
    "a2c_atari": "A2C",
    "adqn_async": "asynchronous n-step Q-learning",
    "a3c_async": "A3C",
}
IN_WORDS = {  # settings that the sentences state, and the list of hyperparameters need not
    *("script", "steps", "eval_games", "eval_policy", "sticky_actions", "noop_max", "fire_at_reset"),
    *("full_action_space", "terminal_on_life_loss", "frame_skip", "frame_stack", "max_episode_steps", "clip_rewards"),
}


def either(values: Iterable[object]) -> str:
    return " or ".join(map(str, dict.fromkeys(values)))


def count(number: object, noun: str) -> str:
    return f"{number} {noun}" + ("" if str(number) == "1" else "s")


def paragraph(variant: Variant) -> str:
    runs, example = variant.runs, variant.example
    settings = example.settings

    def used(name: str, yes: str, no: str) -> str:
        return yes if settings.get(name) else no

    script, games = example.result["script"], list(variant.games)
    seeds = count(either(sorted(len(seeds) for seeds in variant.games.values())), "seed")
    sentences = [
        f"{variant.name} is {ALGORITHMS.get(script, 'an agent')} as implemented in {script}.py of atari-baselines.",
        f"It was trained for {used('target_return', 'at most ', '')}{example.steps:,} agent steps on "
        f"{', '.join(games) if len(games) <= 8 else f'{len(games)} Atari games'}, with {seeds} for each.",
        f"An action lasts {count(settings.get('frame_skip'), 'frame')}, the agent sees the last "
        f"{count(settings.get('frame_stack'), 'observation')}, and a game is cut at "
        f"{settings.get('max_episode_steps')} agent steps.",
    ]
    if example.atari:
        sentences.append(
            "An observation is the maximum of the last two frames. " * (settings.get("frame_skip") != 1)
            + f"Games begin with up to {settings.get('noop_max')} no-ops"
            + used("fire_at_reset", " and, where the game has that action, with FIRE", "")
            + f", and have the {used('full_action_space', 'full', 'minimal')} action set and "
            + used(
                "sticky_actions",
                f"sticky actions with probability {settings.get('sticky_actions')}",
                "no sticky actions",
            )
            + used("terminal_on_life_loss", ". A lost life cuts the bootstrap.", ". Lost lives are ignored.")
        )
    rest = ", ".join(
        f"{name} {value}" for name, value in settings.items() if name not in IN_WORDS and value not in (None, "{}")
    )
    packages = dict.fromkeys(name for run in runs for name in run.config.get("versions", {}))
    versions = [f"{name} {either(run.config.get('versions', {}).get(name) for run in runs)}" for name in packages]
    commits = [commit for run in runs if (commit := run.config.get("git_commit"))]
    sentences += [
        f"Rewards are {used('clip_rewards', 'clipped to [-1, 1] for learning', 'not clipped')}.",
        f"A run's score is the mean unclipped score of {count(settings['eval_games'], 'whole game')}, played by its "
        f"final network with new seeds (policy: {settings.get('eval_policy')}).",
        f"The other hyperparameters are: {rest}.",
        f"The software was {', '.join(versions)}" + (f", at commit {either(commits)}." if commits else "."),
    ]
    return " ".join(sentences)
