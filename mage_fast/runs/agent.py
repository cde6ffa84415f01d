"""Puts together what plays trials: the environment, the model and its sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from mage_fast.envs.loading import EnvSpec, Task
from mage_fast.errors import UsageError
from mage_fast.model.device import choose_device
from mage_fast.model.loading import LoadedModel, find_model, load_model
from mage_fast.sampler.engine import Sampler
from mage_fast.sampler.requests import Sampling
from mage_fast.seeds import derive_seed
from mage_fast.settings.config import Config
from mage_fast.settings.defaults import with_model_defaults
from mage_fast.trials import wording
from mage_fast.trials.chat import ChatFormat, plain_format, template_format
from mage_fast.trials.play import play_trial
from mage_fast.trials.records import Trial
from mage_kernels.selection import BackendChoice, BackendUnavailableError, choose_backend


@dataclass(frozen=True)
class Agent:
    config: Config  # with every default filled in
    env: EnvSpec
    model: LoadedModel
    chat: ChatFormat
    sampler: Sampler
    kernels: BackendChoice

    def play(
        self,
        tasks: Sequence[Task],
        trials_per_task: int,
        occasion: int | str,  # the iteration, or the evaluation's name
        sampling: Sampling,
        on_trial_end: Callable[[], None] = lambda: None,
    ) -> list[Trial]:
        config = self.config
        trials = (
            play_trial(
                self.env, self.chat, config, task, group, derive_seed(config.seed, occasion, group, trial)
            )
            for group, task in enumerate(tasks)
            for trial in range(trials_per_task)
        )
        return self.sampler.run(trials, sampling, on_trial_end)


def load_agent(config: Config, env: EnvSpec) -> Agent:
    device = choose_device(config.device)
    try:
        kernels = choose_backend(config.backend, device)
    except BackendUnavailableError as error:
        raise UsageError(f"--backend {config.backend} cannot run: {error}") from error
    source = find_model(config.model, chain(wording.all_text(), env.sample_text()))
    config = with_model_defaults(config, source.facts)

    if config.prompt_format == "chat":
        chat = template_format(source.tokenizer, source.stop_ids, config.thinking)
    else:
        chat = plain_format(source.tokenizer, source.stop_ids)
    if chat.reply_prefix and config.actions == "choice":
        raise UsageError(
            "this chat template opens a thinking block: use --actions text or --prompt-format plain"
        )

    model = load_model(source, config.seed, config.max_context_tokens, device, kernels.backend)
    sampler = Sampler(model.policy, chat.stop_ids, config.kv_cache_gb, config.max_context_tokens)
    return Agent(config, env, model, chat, sampler, kernels)
