"""Puts together what plays trials: the environment, the model and its sampler."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from mage_fast import ranks
from mage_fast.envs.failures import EnvFailure, FailureLog, or_failure
from mage_fast.envs.loading import EnvSpec, Task
from mage_fast.envs.probing import sample_text
from mage_fast.errors import UsageError
from mage_fast.model.check import probe_attention
from mage_fast.model.device import choose_device, choose_dtype, unavailable_as_mistake
from mage_fast.model.loading import LoadedModel, ModelSource, find_model, load_model
from mage_fast.model.policy import Policy
from mage_fast.sampler.engine import MAX_LIVE_TRIALS, Sampler
from mage_fast.sampler.graphs import CudaRecorder
from mage_fast.sampler.requests import Sampling
from mage_fast.seeds import derive_seed
from mage_fast.settings.config import Config, flag
from mage_fast.settings.defaults import with_model_defaults
from mage_fast.trials import wording
from mage_fast.trials.chat import ChatFormat, plain_format, template_format
from mage_fast.trials.play import Withheld, play_trial
from mage_fast.trials.records import Trial
from mage_kernels.selection import choose_kernels, require_present, triton_interprets
from mage_kernels.self_check import Workload


@dataclass(frozen=True)
class Agent:
    config: Config  # with every default filled in
    env: EnvSpec
    model: LoadedModel
    chat: ChatFormat
    sampler: Sampler
    failures: FailureLog

    def play(
        self,
        groups: Sequence[Sequence[Task]],  # a task for each trial
        occasion: int | str,  # the iteration, or the evaluation's name
        sampling: Sampling,
        on_trial_end: Callable[[], None] = lambda: None,
        withheld: Withheld = None,
    ) -> list[Trial]:
        """Leaves out the trials whose environment failed."""
        seed = partial(derive_seed, self.config.seed, occasion)
        at_once = self.env.pool.size if self.env.pool else MAX_LIVE_TRIALS

        def play_groups(numbers: Sequence[int]) -> list[list[Trial | EnvFailure]]:
            trials = (
                play_trial(self.env, self.chat, self.config, task, group, seed(group, trial), withheld)
                for group in numbers
                for trial, task in enumerate(groups[group])
            )
            played = iter(self.sampler.run(map(or_failure, trials), sampling, on_trial_end, at_once))
            return [[next(played) for _ in groups[group]] for group in numbers]

        return self.failures.survivors(
            [*chain.from_iterable(ranks.share_out(range(len(groups)), play_groups))]
        )

    def ceilings(self, population: dict[str, float]) -> dict[str, float]:
        """They are for the last episode, which a trial that stops at a win may never play."""
        if self.env.ceilings is None or self.config.stop_on_success:
            return {}
        return {
            name: float(best) for name, best in self.env.ceilings(population, self.config.episodes).items()
        }


def load_agent(
    config: Config, env: EnvSpec, warn: Callable[[str], None], more_text: Iterable[str] = ()
) -> Agent:
    device = choose_device(config.device, config.backend)
    workload = Workload(device, choose_dtype(config.precision, device))
    with unavailable_as_mistake():
        require_present(config.backend, config.attention, workload)
    config, source, chat = prepare_chat(config, env, more_text)
    for name, trained in source.facts.trained_with.items():
        if (now := getattr(config, name)) != trained:
            warn(f"{config.model} was trained with {flag(name)} {trained}: prompts for {now} are new to it")
    model = load_model(source, config.seed, config.max_context_tokens, device, config.lora_rank)
    choose_policy_kernels(model.policy, config, warn)
    sampler = start_sampler(model.policy, config, chat.stop_ids, warn)
    return Agent(config, env, model, chat, sampler, FailureLog(warn))


def prepare_chat(
    config: Config, env: EnvSpec, more_text: Iterable[str] = ()
) -> tuple[Config, ModelSource, ChatFormat]:
    """All that comes before the weights. `more_text` adds to the words that `tiny` knows."""
    source = find_model(config.model, chain(wording.all_text(), sample_text(env), more_text))
    config = with_model_defaults(config, source.facts)

    if config.prompt_format == "chat":
        chat = template_format(source.tokenizer, source.stop_ids, config.thinking)
    else:
        chat = plain_format(source.tokenizer, source.stop_ids)
    if chat.reply_prefix and config.actions == "choice":
        raise UsageError(
            "this chat template opens a thinking block: use --actions text or --prompt-format plain"
        )
    return config, source, chat


def choose_policy_kernels(policy: Policy, config: Config, warn: Callable[[str], None]) -> None:
    """Gives the policy the kernels that pass their checks at its shapes."""
    dtype, shapes = choose_dtype(config.precision, policy.device), frozenset(probe_attention(policy))
    workload = Workload(policy.device, dtype, shapes, caps_logits=bool(policy.transform.softcap))
    with unavailable_as_mistake():
        policy.kernels, warnings = choose_kernels(config.backend, config.attention, workload)
    for warning in warnings:
        warn(warning)


def start_sampler(
    policy: Policy, config: Config, stop_ids: frozenset[int], warn: Callable[[str], None]
) -> Sampler:
    def on_graph_failure(reason: str) -> None:
        if config.backend != "auto":
            raise UsageError(f"--backend {config.backend} cannot run: {reason}; try --no-cuda-graphs")
        warn(f"{reason}, so decoding goes on without CUDA graphs, more slowly")

    sampler = Sampler(policy, stop_ids, config.kv_cache_gb, config.max_context_tokens)
    on_gpu = policy.device.type == "cuda" and policy.kernels.paged_attention == "triton"
    if config.cuda_graphs and on_gpu and not triton_interprets():
        sampler.use_graphs(CudaRecorder(), on_graph_failure)
    return sampler
