"""The sampler: continuous batching. Each step prefills and decodes for all open requests together."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mage_fast.base.errors import UsageError
from mage_fast.base.seeds import token_keys
from mage_fast.base.tokens import Tokens, shared_length
from mage_fast.model.choices import ChoiceColumns
from mage_fast.model.device import memory_for
from mage_fast.model.policy import Policy
from mage_fast.model.retrying import ask_as_a_last_resort, retried
from mage_fast.records import Choices, Reply, Request, Sampling
from mage_fast.sampler.graphs import CudaRecorder, Recorder
from mage_fast.sampler.inference import InferenceModel
from mage_fast.sampler.pages import MAX_STEP_TABLES, PageTable, PageTree, empty_table
from mage_fast.settings.resolved import SamplerSettings
from mage_kernels.selection import triton_interprets
from mage_kernels.transfer import upload

MAX_STEP_TOKENS = 2048  # bounds a step's activations; a longer prefill takes several steps
_FEWEST_STEP_TOKENS = 256
_DECODE_MARGIN = 16  # pages left for each older trial when a prompt is admitted, so it is not paused at once


@dataclass(slots=True)
class _Sequence:
    """A trial's latest request, and its pages, which the next one may reuse."""

    request: Request = field(init=False)
    is_open: bool = False  # its reply is still being written
    choices: Choices | None = None  # where the reply stands in the request's trie
    tokens: list[int] = field(default_factory=list)  # the prompt and the reply so far
    table: PageTable = field(default_factory=empty_table)  # the pages of the first len(table) tokens
    logprobs: list[float] = field(default_factory=list)
    allowed: list[Tokens] = field(default_factory=list)

    def begin(self, request: Request) -> None:
        prompt = self.request.prompt if self.tokens else ()
        kept = shared_length(prompt + tuple(self.tokens[len(prompt) :]), request.prompt) if prompt else 0
        del self.table[kept:], self.tokens[kept:]
        self.tokens += request.prompt[kept:]
        self.request, self.choices, self.is_open = request, request.choices, True
        self.logprobs, self.allowed = [], []
        self._take_forced_tokens()

    def accept(self, token: int, logprob: float) -> None:
        self._append(token, logprob)
        self._take_forced_tokens()

    def finish(self, stop_ids: frozenset[int]) -> Reply | None:
        """Closes the request if its reply is whole, and returns that."""
        if self.choices is None:
            last = self.tokens[-1] if self.logprobs else None
            complete = last in stop_ids or last in self.request.stop_ids
        else:
            complete = not self.choices.allowed
        if not complete and len(self.logprobs) < self.request.max_tokens:
            return None
        self.is_open = False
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
    """Our `Engine`. Its cache lasts across requests and trials, until the weights change."""

    def __init__(self, policy: Policy, stop_ids: frozenset[int], settings: SamplerSettings) -> None:
        self._model = InferenceModel(policy, settings)
        self._releases_cache, self._step_tokens = settings.releases_cache, MAX_STEP_TOKENS
        self._stop_ids, self._device = stop_ids, policy.device
        self._sequences: dict[int, _Sequence] = {}  # by trial, oldest first
        self.computed_tokens = 0  # since the weights last changed
        with memory_for(f"a cache of {self._model.cache.planned:,} tokens", "lower --kv-cache-gb"):
            self._reserve_memory()  # so that a cache which cannot be had is refused before a run starts
        self.release_memory()
        ask_as_a_last_resort(self)

    def use_graphs(self, recorder: Recorder, on_failure: Callable[[str], None]) -> None:
        self._model.use_graphs(recorder, on_failure)

    def release_memory(self) -> None:
        """Hands the cache back for the update, if the plan needs that. The next step takes it again."""
        if self._releases_cache:
            self._model.release()

    def spare_memory(self) -> str | None:
        if not self._model.cache.capacity:
            return None
        self._releases_cache = True
        self.release_memory()
        return "the sampler's cache released"

    def weights_changed(self) -> None:
        self._model.refresh()
        self._pages.clear()
        self.computed_tokens = 0

    @contextmanager
    def borrowed(self) -> Iterator["Sampler"]:
        """For an opponent. With pages from earlier iterations, it would round otherwise after a resume."""
        self._pages.clear()
        try:
            yield self
        finally:
            self.release_memory()

    def submit(self, trial: int, request: Request) -> Reply | None:
        if trial not in self._sequences:
            self._sequences[trial] = _Sequence()
        self._sequences[trial].begin(request)
        return self._sequences[trial].finish(self._stop_ids)  # a choice of one is answered without the model

    @torch.no_grad()
    def step(self, sampling: Sampling) -> dict[int, Reply]:
        asking = {trial: sequence for trial, sequence in self._sequences.items() if sequence.is_open}
        idle = [sequence for sequence in self._sequences.values() if not sequence.is_open]

        def work() -> None:
            if not self._model.cache.capacity:
                self._reserve_memory()
            self._compute(list(asking.values()), idle)
            ready = [each for each in asking.values() if len(each.table) == len(each.tokens)]
            self._draw(ready[: self._step_tokens], sampling)

        retried(work, "a step of the sampler", self._shrink)
        return {trial: reply for trial, each in asking.items() if (reply := each.finish(self._stop_ids))}

    def release(self, trial: int) -> None:
        self._sequences.pop(trial, None)

    def _reserve_memory(self) -> None:
        self._model.cache.reserve()
        self._pages = PageTree(self._model.cache.capacity)
        for sequence in self._sequences.values():
            del sequence.table[:]

    def _shrink(self) -> str | None:
        cache = self._model.cache
        self._model.release()  # the failed step has left pages unwritten
        if cache.planned == cache.max_context and self._step_tokens <= _FEWEST_STEP_TOKENS:
            return None
        cache.planned = max(cache.planned * 2 // 3, cache.max_context)
        self._step_tokens = max(self._step_tokens // 2, _FEWEST_STEP_TOKENS)
        return f"a cache of {cache.planned:,} tokens, and {self._step_tokens:,} in a step"

    def _compute(self, live: list[_Sequence], idle: list[_Sequence]) -> None:
        """One pass over the uncached tokens. Short of pages, idle trials lose theirs, then young ones."""
        tokens: list[int] = []
        tables: list[PageTable] = []
        counts: list[int] = []
        for older, sequence in enumerate(live):
            self._pages.match(sequence.table, sequence.tokens)
            cached = len(sequence.table)
            missing = len(sequence.tokens) - cached
            count = min(missing, self._step_tokens - len(tokens))
            if count == 0 or len(tables) == MAX_STEP_TABLES:
                continue
            wanted = missing + (_DECODE_MARGIN * older if missing > 1 else 0)
            if self._pages.vacant < wanted and not self._make_room(wanted, live + idle, older):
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


def start_sampler(
    policy: Policy, settings: SamplerSettings, stop_ids: frozenset[int], warn: Callable[[str], None]
) -> Sampler:
    """With CUDA graphs wherever they can run."""

    def on_graph_failure(reason: str) -> None:
        if settings.backend != "auto":
            raise UsageError(f"--backend {settings.backend} cannot run: {reason}; try --no-cuda-graphs")
        warn(f"{reason}, so decoding goes on without CUDA graphs, more slowly")

    sampler = Sampler(policy, stop_ids, settings)
    on_gpu = policy.device.type == "cuda" and policy.kernels.paged_attention == "triton"
    if settings.cuda_graphs and on_gpu and not triton_interprets():
        sampler.use_graphs(CudaRecorder(), on_graph_failure)
    return sampler
