"""Finds and loads the models that play against the policy."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import date
from typing import NamedTuple

import torch

from mage_fast.algorithms.league import League
from mage_fast.base.errors import UsageError
from mage_fast.memory.planner import MemoryPlan
from mage_fast.model.check import choose_policy_kernels
from mage_fast.model.device import memory_for
from mage_fast.model.loading import LoadedModel, ModelSource, find_model, load_model
from mage_fast.model.policy import Policy
from mage_fast.records import Sampling
from mage_fast.rollout.formats import chat_format
from mage_fast.rollout.memory import memory_named
from mage_fast.rollout.opponents import Opponent
from mage_fast.rollout.schedule import Schedule
from mage_fast.run.plan import Plan
from mage_fast.sampler.batching import start_sampler
from mage_fast.settings.config import MEMORIES, read_setting
from mage_fast.settings.facts import BARE_REPLIES, UNMARKED_REVISION, ModelFacts
from mage_fast.settings.resolved import RolloutSettings, Settings

Warn = Callable[[str], None]


class FoundOpponent(NamedTuple):
    source: ModelSource
    schedule: Schedule


def find_opponents(
    plan: Plan, schedule: Schedule, tiny_words: Callable[[], Iterator[str]], warn: Warn
) -> list[FoundOpponent]:
    """Those of `--opponent-model`. No weights are read."""
    found = []
    for name in plan.draft.config.opponent_model:
        try:
            source = find_model(name, tiny_words())
        except UsageError as error:
            raise UsageError(f"--opponent-model: {str(error).replace('use --model', 'use')}") from error
        facts = source.facts
        if facts.tells_date and not plan.draft.config.date:  # or a resumed run would tell it another
            plan.draft.config = replace(plan.draft.config, date=date.today().isoformat())
        lists_actions = all(each.lists_actions for each in plan.env.singly() if each.seats_models)
        settings = _prompting(facts, replace(schedule.settings, date=plan.draft.config.date), lists_actions)
        if settings.actions == "choice" and not lists_actions:
            raise UsageError(f"--opponent-model {name} chooses among legal actions, and this game lists none")
        if (flags := facts.trained_with.get("prompt_flags", "")) != settings.prompt_flags:
            warn(f"--opponent-model {name} was trained with {flags}, and plays with the usual prompts")
        chat = chat_format(source.tokenizer, source.stop_ids, settings, facts.has_imitated, source.embeddings)
        if chat.reply_prefix and not settings.samples_free_text:  # its template always opens a thinking block
            settings = replace(settings, actions="text")
        is_bare = bool(facts.trained_with.get(BARE_REPLIES))
        own = Schedule(plan.env, chat, memory_named(settings.memory), settings, bare_replies=is_bare)
        found.append(FoundOpponent(source, own))
    return found


def _prompting(facts: ModelFacts, run: RolloutSettings, lists_actions: bool) -> RolloutSettings:
    """As it was trained, if one of our runs trained it. The learner's system message is not for it."""
    marks = facts.trained_with
    if marks.get("prompt_flags", "") != run.prompt_flags:
        run = replace(run, reasoning_tokens=0, show_outcome=True, prompts={})
    usual = {
        "prompt_format": "chat" if facts.has_chat_template else "plain",
        "actions": "choice" if lists_actions else "text",
        "revision": UNMARKED_REVISION if marks else run.revision,
    }
    return replace(
        run,
        **{name: read_setting(name, marks.get(name, default)) for name, default in usual.items()},
        memory=marks["memory"] if marks.get("memory") in MEMORIES else "history",  # a model may name no code
        thinking=False,
        keep_reasoning=False,
        max_context_tokens=min(run.max_context_tokens, facts.context_limit or run.max_context_tokens),
    )


def load_opponent(
    found: FoundOpponent, settings: Settings, cache_bytes: int, device: torch.device, warn: Warn
) -> tuple[Opponent, LoadedModel]:
    context = found.schedule.settings.max_context_tokens
    # With a seed of its own, `tiny` is the same opponent in every run.
    frozen = replace(
        settings.model, model=found.source.name, lora_rank=0, max_context_tokens=context, seed=-1
    )
    model = load_model(found.source, frozen, device, trains=False)
    choose_policy_kernels(model.policy, frozen, warn)
    cache = replace(
        settings.sampler, kv_cache_gb=0, planned_cache_bytes=cache_bytes, max_context_tokens=context
    )
    sampler = start_sampler(model.policy, cache, found.schedule.chat.stop_ids, warn)
    return Opponent(found.schedule, Sampling(), sampler.borrowed), model


def start_league(
    policy: Policy, schedule: Schedule, settings: Settings, memory: MemoryPlan, warn: Warn
) -> League:
    with memory_for("the league's copy of the policy", "set --lora-rank, or --league 0"):
        twin = policy.twin(is_trained=False)
    cache = replace(settings.sampler, kv_cache_gb=0, planned_cache_bytes=memory.cache_bytes)
    sampler = start_sampler(twin, cache, schedule.chat.stop_ids, warn)
    return League(policy, twin, sampler, schedule, settings.algorithm)
