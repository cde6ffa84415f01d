"""Continuous batching. Each trial is a generator that yields a request and is sent the reply."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from mage_fast.errors import UsageError
from mage_fast.model.choices import ChoiceColumns
from mage_fast.model.device import memory_for
from mage_fast.model.policy import Policy
from mage_fast.sampler.graphs import Recorder
from mage_fast.sampler.inference import InferenceModel
from mage_fast.sampler.pages import PageTable, PageTree, empty_table
from mage_fast.sampler.requests import Asking, Choices, Reply, Request, Sampling
from mage_fast.seeds import token_keys
from mage_fast.tokens import Tokens, shared_length
from mage_fast.waiting import Wait, ended
from mage_kernels.transfer import upload

MAX_LIVE_TRIALS = 512  # bounds a step's logits, and the environments that exist at once
MAX_STEP_TOKENS = 2048  # bounds a step's activations; a longer prompt takes several steps
_DECODE_MARGIN = 16  # pages left for each older trial when a prompt is admitted, so it is not paused at once

Result = TypeVar("Result")


@dataclass(slots=True)
class _Sequence:
    """A live trial, and the reply that it is waiting for."""

    number: int
    trial: Asking[Any]
    wait: Wait | None = None  # while its environment works in another process
    request: Request = field(init=False)
    choices: Choices | None = None  # where the reply stands in the request's trie
    tokens: list[int] = field(default_factory=list)  # the prompt and the reply so far
    table: PageTable = field(default_factory=empty_table)  # the pages of the first len(table) tokens
    logprobs: list[float] = field(default_factory=list)
    allowed: list[Tokens] = field(default_factory=list)

    def advance(self, reply: Reply | None, stop_ids: frozenset[int]) -> None:
        """Runs the trial until it needs the model or has to wait. Raises StopIteration at its end."""
        while not isinstance(asked := self.trial.send(reply), Wait):
            self._begin(asked)
            if (reply := self.reply(stop_ids)) is None:  # a choice of one is answered without the model
                break
        self.wait = asked if isinstance(asked, Wait) else None

    def _begin(self, request: Request) -> None:
        del self.table[shared_length(tuple(self.tokens), request.prompt) :]
        self.request, self.choices = request, request.choices
        self.tokens, self.logprobs, self.allowed = list(request.prompt), [], []
        self._take_forced_tokens()

    def accept(self, token: int, logprob: float) -> None:
        self._append(token, logprob)
        self._take_forced_tokens()

    def reply(self, stop_ids: frozenset[int]) -> Reply | None:
        """None while it is unfinished."""
        if self.choices is None:
            complete = bool(self.logprobs) and self.tokens[-1] in stop_ids
        else:
            complete = not self.choices.allowed
        if not complete and len(self.logprobs) < self.request.max_tokens:
            return None
        allowed = None if self.choices is None else tuple(self.allowed)
        return Reply(tuple(self.tokens[len(self.request.prompt) :]), tuple(self.logprobs), allowed, complete)

    def _take_forced_tokens(self) -> None:
        while self.choices is not None and len(self.choices.allowed) == 1:
            self._append(self.choices.allowed[0], 0.0)

    def _append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.choices is not None:
            self.allowed.append(self.choices.allowed)
            self.choices = self.choices.after[token]


class Sampler:
    def __init__(self, policy: Policy, stop_ids: frozenset[int], cache_gb: float, max_context: int) -> None:
        self._model = InferenceModel(policy, cache_gb, max_context)
        self._stop_ids, self._device = stop_ids, policy.device
        self.computed_tokens = 0  # since the weights last changed
        self._reserve_memory()  # so that a cache which cannot be had is refused before a run starts
        self.release_memory()

    def use_graphs(self, recorder: Recorder, on_failure: Callable[[str], None]) -> None:
        self._model.use_graphs(recorder, on_failure)

    def release_memory(self) -> None:
        """Hands a GPU's cache back for the update. The next `run` sizes it anew from what is then free."""
        self._model.release()

    def weights_changed(self) -> None:
        self._model.refresh()
        self._pages.clear()
        self.computed_tokens = 0

    @torch.no_grad()
    def run(
        self,
        trials: Iterable[Asking[Result]],
        sampling: Sampling,
        on_trial_end: Callable[[], None] = lambda: None,
        at_once: int = MAX_LIVE_TRIALS,
    ) -> list[Result]:
        """Plays the trials to their ends, each at its own pace, and returns their results in order."""
        if not self._model.cache.capacity:
            self._reserve_memory()
        unstarted = (_Sequence(number, trial) for number, trial in enumerate(trials))
        live: list[_Sequence] = []  # oldest first
        results: dict[int, Result] = {}

        def goes_on(sequence: _Sequence, reply: Reply | None = None) -> bool:
            try:
                sequence.advance(reply, self._stop_ids)
            except StopIteration as end:
                results[sequence.number] = end.value
                on_trial_end()
                return False
            return True

        def lives(sequence: _Sequence, over: set[Wait]) -> bool:
            if sequence.wait:
                return sequence.wait not in over or goes_on(sequence)
            reply = sequence.reply(self._stop_ids)
            return reply is None or goes_on(sequence, reply)

        while True:
            live += islice(filter(goes_on, unstarted), min(at_once, MAX_LIVE_TRIALS) - len(live))
            if not live:
                return [results[number] for number in range(len(results))]
            asking = [sequence for sequence in live if not sequence.wait]
            with memory_for("a step of the sampler", "set a lower --kv-cache-gb"):
                self._compute(asking, [sequence for sequence in live if sequence.wait])
                self._draw([each for each in asking if len(each.table) == len(each.tokens)], sampling)
            over = ended([sequence.wait for sequence in live if sequence.wait], at_least_one=not asking)
            live = [sequence for sequence in live if lives(sequence, over)]

    def _reserve_memory(self) -> None:
        self._model.cache.reserve()
        self._pages = PageTree(self._model.cache.capacity)

    def _compute(self, live: list[_Sequence], waiting: list[_Sequence]) -> None:
        """One pass over the uncached tokens. Short of pages, waiting trials lose theirs, then young ones."""
        tokens: list[int] = []
        tables, counts = [], []
        for older, sequence in enumerate(live):
            self._pages.match(sequence.table, sequence.tokens)
            cached = len(sequence.table)
            missing = len(sequence.tokens) - cached
            count = min(missing, MAX_STEP_TOKENS - len(tokens))
            if count == 0:
                continue
            wanted = missing + (_DECODE_MARGIN * older if missing > 1 else 0)
            if self._pages.vacant < wanted and not self._make_room(wanted, live + waiting, older):
                break
            new_tokens = tuple(sequence.tokens[cached : cached + count])
            self._pages.extend(sequence.table, new_tokens)
            tokens += new_tokens
            tables.append(sequence.table)
            counts.append(count)
        if tokens:
            self._model.compute(tokens, tables, counts)
            self.computed_tokens += len(tokens)

    def _make_room(self, wanted: int, live: list[_Sequence], older: int) -> bool:
        found = self._pages.make_room(wanted, [sequence.table for sequence in live], protected=older + 1)
        if not found and older == 0:
            raise ValueError(f"{len(live[0].tokens)} tokens do not fit a cache of {self._pages.capacity}")
        return found

    def _draw(self, ready: list[_Sequence], sampling: Sampling) -> None:
        writing = [sequence for sequence in ready if sequence.choices is None]
        choosing = [sequence for sequence in ready if sequence.choices is not None]
        drawn = [self._start_draw(batch, sampling) for batch in (writing, choosing) if batch]
        if not drawn:
            return
        tokens, logprobs = torch.cat(drawn, 1).tolist()  # the step's one wait for the GPU
        if not math.isfinite(sum(logprobs)):
            raise UsageError(
                "the model's logits are not finite: its weights are damaged, or --lr is far too high"
            )
        for sequence, token, logprob in zip(writing + choosing, tokens, logprobs, strict=True):
            sequence.accept(int(token), logprob)

    def _start_draw(self, batch: list[_Sequence], sampling: Sampling) -> Tensor:
        allowed = [sequence.choices.allowed for sequence in batch if sequence.choices is not None]
        keys = token_keys([(each.request.trial_seed, each.request.row, len(each.logprobs)) for each in batch])
        choices = ChoiceColumns.of(allowed, self._device) if allowed else None
        pages = [sequence.table[-1] for sequence in batch]
        return self._model.draw(pages, upload(keys, self._device), sampling, choices)
