"""A variant's paragraph for a paper's method section.

It names the script and the version of its code, and never an algorithm: a script is there to be edited.
"""

import json
import statistics
from collections.abc import Iterable

from benchmark.report.folders import Run, short_commit
from benchmark.report.variants import Variant, differing, group, span

IN_WORDS = {  # settings that the sentences state, and the list of hyperparameters need not
    *("script", "eval_episodes", "eval_policy", "max_episode_steps", "frame_skip", "frame_stack", "clip_rewards"),
    *("sticky_actions", "noop_min", "noop_max", "fire_at_reset", "full_action_space", "terminal_on_life_loss"),
    *("mode", "difficulty", "obs_type", "wrappers", "env_kwargs"),
}
PACKAGES = ("torch", "gymnasium")  # and the emulator's, where it ran


def either(values: Iterable[object]) -> str:
    return " or ".join(map(str, dict.fromkeys(values)))


def listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def count(number: object, noun: str) -> str:
    return f"{number} {noun}" + ("" if str(number) == "1" else "s")


def hyperparameters(runs: list[Run], others: list[Run]) -> str:
    """The preset, the flags that were given, and what sets these runs apart from others of that script and preset."""
    run = runs[0]
    presets = either(one.config.get("preset") for one in runs)
    kin = [one for one in others if all(one.config.get(key) == run.config.get(key) for key in ("script", "preset"))]
    names = differing([run.settings, *(one.settings for one in kin if one.suite == run.suite)])
    for one in runs:  # an old run does not record which flags were given
        names += [name for name in one.config.get("given_flags", one.settings) if name in one.config]
    names = [name for name in dict.fromkeys(names) if name in run.settings or run.config.get(name) is False]
    names = [name for name in names if name not in IN_WORDS and name not in run.config.get("free_flags", ())]
    if run.config["total_timesteps"] <= run.steps:  # else it is the length of schedules that the run did not finish
        names = [name for name in names if name != "total_timesteps"]
    values = {name: run.settings.get(name, False) for name in names}
    words = [
        f"{name} {'on' if value is True else 'off' if value is False else value}" for name, value in values.items()
    ]
    return listed([f"its {presets} preset"] * bool(run.config.get("preset")) + words or ["its defaults"])


def protocol(run: Run) -> str:
    settings = run.settings
    facts = [f"frame skip {settings.get('frame_skip', 1)}", f"frame stack {settings.get('frame_stack', 1)}"]
    facts = [fact for fact in facts if run.atari or not fact.endswith(" 1")]
    if run.atari:
        sticky, most, least = settings.get("sticky_actions"), settings.get("noop_max"), settings.get("noop_min", 0)
        facts += [
            f"sticky actions with probability {sticky}" if sticky else "no sticky actions",
            f"{least} to {most - 1 + least} no-ops at reset" if most else "no no-ops",
            *["FIRE at reset"] * ("fire_at_reset" in settings),
            f"the {'full' if 'full_action_space' in settings else 'minimal'} action set",
            *["RAM observations"] * ("obs_type" in settings),
            "a lost life as terminal in training" if "terminal_on_life_loss" in settings else "lost lives ignored",
        ]
    elif "env_kwargs" in settings:
        facts.append(f"the arguments {json.dumps(settings['env_kwargs'], ensure_ascii=False)}")
    facts += [f"the wrapper {name}" for name in settings.get("wrappers", [])]
    facts += ["rewards clipped to [-1, 1] in training"] * ("clip_rewards" in settings)
    if limit := settings.get("max_episode_steps"):
        facts.append(f"a limit of {limit:,} agent steps an episode")
    return f"The environments had {listed(facts)}." if facts else ""


def evaluation(runs: list[Run]) -> str:
    run = runs[0]
    text = (
        f"A run's score is the mean unclipped return of {count(len(run.returns), 'evaluation episode')} of its final "
        f"network (policy: {run.settings.get('eval_policy')})."
    )
    if all(one.truncated is not None for one in runs):
        lengths = [length for one in runs for length in one.result["eval_lengths"]]
        cut = sum(one.truncated or 0 for one in runs)
        text += f" They lasted {statistics.fmean(lengths):,.0f} steps on average"
        text += f", and {cut:,} of {len(lengths):,} were truncated." if cut else "."
    return text


def software(runs: list[Run]) -> str:
    packages = [*PACKAGES, *["ale-py"] * any(run.atari for run in runs)]
    packages += ["vizdoom"] * any("vizdoom" in run.game.lower() for run in runs)
    known = [run.config.get("versions", {}) for run in runs]
    versions = [f"{name} {found}" for name in packages if (found := either(one[name] for one in known if name in one))]
    origin = f"version {either(run.code for run in runs)}"
    commits = either(
        short_commit(v["git_commit"]) for run in runs for v in run.history if v["hash"] and v["git_commit"]
    )
    origin += f", commit {commits}" if commits else ""
    text = f"The code ({origin}) builds on atari-baselines" + (f", with {listed(versions)}." if versions else ".")
    if any(len({run.code for run in suite}) > 1 for suite in group(runs, lambda run: run.suite).values()):
        text += " Runs of these different versions of the code are pooled."
    return text


def paragraph(variant: Variant, others: list[Variant]) -> str:
    """Tasks with settings of their own get sentences of their own."""
    examples = [runs[0] for other in others for runs in other.games.values()]
    sentences = []
    for runs in group(variant.runs, lambda run: run.suite).values():
        games = group(runs, lambda run: run.game)
        sentences += [
            f"{variant.name} was trained for {span(run.steps for run in runs)} agent steps on "
            f"{listed(games) if len(games) <= 8 else f'{len(games)} Atari games'}, with "
            f"{count(either(sorted(map(len, games.values()))), 'seed')}{' for each' * (len(games) > 1)}, by the script "
            f"{runs[0].config['script']}.py with {hyperparameters(runs, examples)}.",
            protocol(runs[0]),
            evaluation(runs),
        ]
    return " ".join(filter(None, [*sentences, software(variant.runs)]))
