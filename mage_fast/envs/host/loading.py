"""From `--env` and its options to a source of environments."""

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from mage_fast.base.errors import UsageError, one_line
from mage_fast.base.user_code import pinned_files
from mage_fast.base.waiting import Wait, Waiting, run_together
from mage_fast.base.working_folder import users_folder
from mage_fast.envs.host.checks import check_env
from mage_fast.envs.host.failures import EnvFailure
from mage_fast.envs.host.finding import env_factory
from mage_fast.envs.host.instances import Instance, LocalInstance
from mage_fast.envs.host.pool import WorkerPool
from mage_fast.envs.host.remote import RemoteInstance
from mage_fast.envs.host.worker import recipe_for
from mage_fast.envs.population import whole_shares
from mage_fast.settings.config import REVISION
from mage_fast.settings.facts import EnvFacts

Asked = TypeVar("Asked")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class EnvSpec(EnvFacts):
    """A source of an environment's instances, and its optional attributes. docs/own-environment.md."""

    new_instance: Callable[[], Instance]
    timeout_reward: float = 0.0
    no_action_reward: float = 0.0
    cases: int = 1  # `seed % cases` picks among this many tasks, which are then dealt evenly
    held_out: tuple[str, ...] = ()
    ceilings: Callable[[dict[str, float], int], dict[str, float]] | None = None
    caveat: str = ""
    thread_safe: bool = False
    variants: dict[str, "EnvSpec"] = field(default_factory=dict)  # for evaluation, by their options
    pool: WorkerPool | None = None  # shared with the variants
    at_once: int = 1  # of the jobs of `run`

    def using(
        self, use: Callable[[Instance], Generator[Asked, Any, Result]]
    ) -> Generator[Asked | Wait, Any, Result]:
        """Lends `use` a new instance."""
        instance = self.new_instance()
        try:
            yield from instance.call("__init__")
            result = yield from use(instance)
            yield from instance.call("close")
        finally:
            instance.release()
        return result

    def run(self, jobs: Iterable[Waiting[Result]]) -> list[Result]:
        """For jobs that each use one instance, and no model."""
        return run_together(jobs, self.at_once)

    def close(self) -> None:
        """Ends the workers. Later use starts new ones."""
        if self.pool:
            self.pool.close()


_PLAIN_ATTRIBUTES = (
    *("max_turns", "reward_scale", "timeout_reward", "no_action_reward", "cases", "ceilings"),
    *("caveat", "choice_caveat", "default_workers", "default_timeout", "thread_safe", "is_terse"),
)


def load_env(
    name: str,
    options: Mapping[str, object],
    workers: int | None = None,
    timeout: float | None = None,
    hash_seed: int = 0,
    revision: int = REVISION,
) -> EnvSpec:
    """Makes one instance in this process, to read its attributes. None takes the value that it asks for."""
    pinned_files.clear()
    attributes, changes = _read_attributes(name, options, revision)
    size = attributes.get("default_workers", 0) if workers is None else workers
    if size and "__main__" in name.split(":"):
        raise UsageError(f"a worker cannot import {name}: name its file, or set --env-workers 0")
    timeout = timeout or attributes.get("default_timeout", EnvSpec.default_timeout)
    variants = {
        ", ".join(f"{key}={value}" for key, value in changed.items()): {**options, **changed}
        for changed in changes
    }
    theirs = {label: _read_attributes(name, chosen, revision)[0] for label, chosen in variants.items()}
    is_shared = all(each.get("thread_safe") for each in (attributes, *theirs.values()))
    pool = WorkerPool(size, timeout, hash_seed, is_shared) if size else None

    def spec(chosen: Mapping[str, object], **fields: Any) -> EnvSpec:
        if not pool:
            return EnvSpec(new_instance=partial(LocalInstance, env_factory(name, chosen, revision)), **fields)
        remote = partial(RemoteInstance, pool, recipe_for(name, chosen, revision))
        return EnvSpec(new_instance=remote, pool=pool, at_once=pool.capacity, **fields)

    specs = {label: spec(chosen, **theirs[label]) for label, chosen in variants.items()}
    return spec(options, **attributes, variants=specs)


@users_folder()
def _read_attributes(
    name: str, options: Mapping[str, object], revision: int
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Also returns the options that each variant changes."""
    make = env_factory(name, options, revision)
    try:
        env = make()
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        # A ValueError is how a constructor refuses an option. Anything else may be a bug in it.
        trace = "" if isinstance(error, ValueError) else EnvFailure.of(error, "__init__").trace
        kind = "KeyError: " * isinstance(error, KeyError)  # whose message is only the key
        raise EnvFailure(f"cannot create environment {name}: {kind}{one_line(error)}", trace) from error
    instance = LocalInstance(lambda: env)
    instance.call_now("__init__")
    try:
        check_env(env, name)
        population = dict(getattr(env, "population", {}))
        whole_shares(population)  # refuses a bad weight before a model is loaded
        attributes = {key: getattr(env, key) for key in _PLAIN_ATTRIBUTES if hasattr(env, key)} | {
            "population": population,
            "held_out": tuple(getattr(env, "held_out", ())),
            "choice_options": dict(getattr(env, "choice_options", {})),
            "has_expert": hasattr(env, "expert_action"),
            "has_expert_notes": hasattr(env, "expert_note"),
        }
        return attributes, list(getattr(env, "variants", ()))
    finally:
        instance.release()  # a `close` that counts on a `reset` may fail here, and that is no fault
