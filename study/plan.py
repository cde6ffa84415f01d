"""Which runs the study makes, and what it reads from each."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

SEEDS = (1, 2, 3)
Reading: TypeAlias = Callable[[dict[str, Any]], float | None]  # of eval.json, or a line of metrics.jsonl


@dataclass(frozen=True)
class Run:
    name: str  # of its folder
    label: str
    flags: str
    start: str | None = None  # the run whose model it trains on
    test_flags: str | None = None  # if it is tested on other tasks than it trained on


@dataclass(frozen=True)
class Experiment:
    title: str
    runs: tuple[Run, ...]
    columns: dict[str, Reading]
    curve: tuple[str, Reading]
    ceilings: tuple[float, ...] = ()


def _at(*keys: str | int) -> Reading:
    """None for a run that has no such figure."""

    def read(record: Any) -> float | None:
        for key in keys:
            if not record or (isinstance(key, str) and key not in record):
                return None
            record = record[key]
        return record

    return read


def _last_return(*keys: str) -> Reading:
    return _at(*keys, "return_by_episode", -1)


_BOTS = ("conservative", "aggressive", "intermediate")
_KUHN_CEILINGS = (1 / 9, 7 / 18)
_CHIPS = ("chips in the last episode", _last_return())


def _pinned(iterations: int) -> str:
    """A run's length, and the wording that the comparisons were measured in."""
    return f"--iterations {iterations} --decay-iterations {iterations} --revision 2"


def _poker(name: str, label: str, flags: str, test_flags: str | None = None) -> Run:
    """With the papers' arithmetic, which --entropy-coef selects: it is their methods that are compared."""
    return Run(name, label, f"{flags} --entropy-coef 2.5 {_pinned(500)} --eval-trials 2016", None, test_flags)


_MAGE = _poker("mage", "MAGE", "--algo mage")

_ALGORITHMS = Experiment(
    "Kuhn poker: algorithms",
    (
        _MAGE,
        _poker("lamer", "LaMer", "--algo lamer"),
        _poker("gigpo", "GiGPO", "--algo gigpo"),
        _poker("grpo", "GRPO", "--algo grpo"),
        _poker("rloo", "RLOO", "--algo rloo"),
    ),
    {
        "episode 1": _at("return_by_episode", 0),
        "episode 2": _at("return_by_episode", 1),
        "episode 3": _last_return(),
        "without memory": _last_return("without", "memory"),
        "against nash": _last_return("held_out", "nash"),
    },
    _CHIPS,
    _KUHN_CEILINGS,
)

_WHOLE_POPULATION = f"--env-option opponents={','.join(_BOTS)}"
_OPPONENTS = Experiment(
    "Kuhn poker: opponents",
    (
        _MAGE,
        _poker("mixed", "mixed groups", "--mix-opponents"),
        *(
            _poker(bot, f"{bot} alone", f"--env-option opponents={bot}", test_flags=_WHOLE_POPULATION)
            for bot in _BOTS
        ),
    ),
    {
        "all three": _last_return(),
        **{bot: _last_return("by_opponent", bot) for bot in _BOTS},
        "nash": _last_return("held_out", "nash"),
    },
    _CHIPS,
    _KUHN_CEILINGS,
)

_TEACHERS = Path(__file__).with_name("scripted_kuhn.py")
_NOTES = "--memory reflection --groups 36 --max-reply-tokens 8"
_LESSONS = f"{_NOTES} --algo sft --episodes 3 --lr 2.5e-3 {_pinned(300)} --env '{_TEACHERS}:Planner'"
_AS_POKER = "--env kuhn --eval-trials 2016"
# The KL term keeps the notes in the teacher's words, and the choice between them open.
_PRACTICE = f"{_NOTES} --lr 5e-4 --entropy-coef 0 --kl-coef 1 --eval-trials 2016"
_REFLECTIONS = Experiment(
    "Kuhn poker: reflections",
    (
        Run("notes-start", "supervised start", f"{_LESSONS} --eval-trials 0", test_flags=_AS_POKER),
        Run("notes", "MAGE, 250 iterations", f"{_PRACTICE} {_pinned(250)}", start="notes-start"),
        Run("notes-long", "MAGE, 750 iterations", f"{_PRACTICE} {_pinned(750)}", start="notes-start"),
    ),
    {
        "episode 1": _at("return_by_episode", 0),
        "episode 3": _last_return(),
        "notes blanked": _last_return("without", "notes"),
        "without memory": _last_return("without", "memory"),
    },
    _CHIPS,
    _KUHN_CEILINGS,
)

_PASSES = {f"pass@{k}": _at("success_by_episode", k - 1) for k in (1, 2, 3)}
_ONE_BOX = "--env sokoban --env-option boxes=1 --env-option min_moves=1 --eval-trials 1024"
_SMALL_ROOMS = (
    f"{_ONE_BOX} --env-option size=5 --env-option max_moves=3 "
    f"--groups 16 --lr 2e-3 --weight-decay 0.01 {_pinned(300)}"
)
_RETRIES = Experiment(
    "Sokoban: LaMer and GiGPO",
    (
        Run("retry-lamer", "LaMer, entropy 0.1", f"{_SMALL_ROOMS} --algo lamer --entropy-coef 0.1"),
        Run("retry-gigpo", "GiGPO, entropy 0.1", f"{_SMALL_ROOMS} --algo gigpo --entropy-coef 0.1"),
        Run("retry-gigpo-open", "GiGPO, entropy 0.5", f"{_SMALL_ROOMS} --algo gigpo --entropy-coef 0.5"),
    ),
    {
        **_PASSES,
        "pass@3 without memory": _at("without", "memory", "success_by_episode", 2),
        "diversity, bits": _at("diversity", "entropy_bits"),
    },
    ("reward in the last episode", _last_return()),
)

_ROOMS = f"{_ONE_BOX} --env-option max_moves=8 --groups 32"
_MORE = f"{_ROOMS} --lr 5e-4 --group-size 4 {_pinned(150)}"
_IMITATION = Experiment(
    "Sokoban: StepAgent",
    (
        Run("sft-start", "sft start", f"{_ROOMS} --algo sft --lr 3e-3 {_pinned(1000)}"),
        Run("sft", "then sft", f"{_MORE} --algo sft", start="sft-start"),
        Run("implicit", "then stepagent-implicit", f"{_MORE} --algo stepagent-implicit", start="sft-start"),
        Run("inverse", "then stepagent-inverse", f"{_MORE} --algo stepagent-inverse", start="sft-start"),
    ),
    _PASSES,
    ("agreement with the expert", _at("agreement")),
)

_FEW = f"{_ROOMS} --env '{Path(__file__).with_name('few_levels.py')}:FewLevels' --eval-episodes 1"
_AGAIN = f"{_FEW} --lr 1e-3 --group-size 4 {_pinned(60)}"
_FEW_TRAJECTORIES = Experiment(
    "Sokoban: StepAgent on few levels",
    (
        Run("few-start", "sft start", f"{_FEW} --algo sft --lr 3e-3 --optimiser muon {_pinned(240)}"),
        *(
            Run(f"few-{algo}", f"then {algo}", f"{_AGAIN} --algo {algo}", start="few-start")
            for algo in ("sft", "stepagent-implicit", "stepagent-inverse")
        ),
    ),
    {"pass@1": _PASSES["pass@1"]},
    _IMITATION.curve,
)


def _closed(record: dict[str, Any]) -> float:
    """The share of the gap between the best results without memory and with it."""
    without, best = record["ceilings"]["memoryless"], record["ceilings"]["optimal"]
    return (record["return_by_episode"][-1] - without) / (best - without)


_SUITE = Experiment(
    "Hidden-rule games",
    tuple(Run(game, game, f"--env {game}") for game in ("bandit", "lock", "pennies", "drift", "password")),
    {"episode 3": _last_return(), "without memory": _last_return("without", "memory"), "closed": _closed},
    ("share closed", _closed),
    (0, 1),
)

EXPERIMENTS = (_SUITE, _ALGORITHMS, _OPPONENTS, _REFLECTIONS, _RETRIES, _IMITATION, _FEW_TRAJECTORIES)
