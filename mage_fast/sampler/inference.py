"""The policy as the sampler runs it: an inference copy of the decoder, over a paged cache."""

import copy
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mage_fast.errors import UsageError
from mage_fast.model.attention import run_decoder
from mage_fast.model.check import probe_attention
from mage_fast.model.choices import ChoiceColumns
from mage_fast.model.policy import Policy
from mage_fast.sampler.pages import PageTable
from mage_fast.sampler.requests import Sampling
from mage_kernels.attention import Scoring
from mage_kernels.packed_linear import PackedWeight, packing_pays
from mage_kernels.paged_attention import PageTables, paged_attention
from mage_kernels.sampling import keep_likeliest, sample

DEFAULT_CACHE_GB = 4.0
_GIB = 2**30


class PackedLinear(nn.Module):
    """Stands in for the linear layer that owns `weight`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self._packed = PackedWeight(self.weight)

    def refresh(self) -> None:
        self._packed.repack(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self._packed.linear(x, self.bias)


class InferenceModel:
    def __init__(self, policy: Policy, cache_gb: float, max_context: int) -> None:
        self._policy = policy
        self._decoder = policy.decoder
        self._full_head: PackedLinear | None = None
        self._packed: list[PackedLinear] = []
        if policy.backend == "native" and packing_pays():
            self._pack_linear_layers()

        shapes = [(key, value) for key, value, _ in probe_attention(policy)]
        width = policy.head.in_features
        page_bytes = policy.head.weight.element_size() * (
            width + sum(k.numel() + v.numel() for k, v in shapes)
        )
        self.capacity = _pages_within(cache_gb, page_bytes, max_context)
        empty = policy.head.weight.new_empty
        try:
            self._layers = [
                (empty(self.capacity, *key), empty(self.capacity, *value)) for key, value in shapes
            ]
            # Kept so that a trial which reaches a cached token can sample from it without computing it again.
            self._hidden = empty(self.capacity, width)
        except RuntimeError as error:
            size = self.capacity * page_bytes / _GIB
            raise UsageError(
                f"a cache of {size:.3g} GiB does not fit in memory: lower --kv-cache-gb"
            ) from error

    def refresh(self) -> None:
        for layer in self._packed:
            layer.refresh()

    def compute(self, tokens: Sequence[int], tables: Sequence[PageTable], counts: Sequence[int]) -> None:
        """Fills the last `counts` pages of each table. A table may lean on pages that this call fills."""
        device, backend = self._policy.device, self._policy.backend
        positions: list[int] = []
        new_pages: list[int] = []
        for table, count in zip(tables, counts, strict=True):
            positions += range(len(table) - count, len(table))
            new_pages += table[-count:]
        ids, position_ids, pages = torch.tensor([tokens, positions, new_pages], device=device)
        page_tables, layers = PageTables.build(tables, counts, device), iter(self._layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            key_pages, value_pages = next(layers)
            key_pages.index_copy_(0, pages, key)
            value_pages.index_copy_(0, pages, value)
            return paged_attention(query, key_pages, value_pages, page_tables, scoring, backend)

        self._hidden.index_copy_(0, pages, run_decoder(self._decoder, ids, position_ids, attend))

    def draw(
        self, pages: Sequence[int], keys: Tensor, sampling: Sampling, choices: ChoiceColumns | None
    ) -> tuple[list[int], list[float]]:
        """The token after each page, and its log-prob."""
        hidden = self._hidden[torch.tensor(pages, device=self._policy.device)]
        columns = None if choices is None else choices.tokens
        head = self._policy.head_over(columns, sampling.temperature or 1.0)
        if choices is None and self._full_head is not None:
            logits = self._full_head(hidden)
        else:
            logits = F.linear(hidden, head.weight, head.bias)
        if not logits.sum().isfinite():
            raise UsageError(
                "the model's logits are not finite: its weights are damaged, or --lr is far too high"
            )
        if choices is not None:
            logits.masked_fill_(~choices.allowed, -torch.inf)
        top_k = 1 if sampling.temperature == 0 else sampling.top_k
        if top_k or sampling.top_p < 1:
            logits = keep_likeliest(logits, head.transform, top_k, sampling.top_p)
        tokens, logprobs = sample(
            logits, keys.to(logits.device), head.transform, self._policy.backend, columns
        )
        return tokens.tolist(), logprobs.tolist()

    def _pack_linear_layers(self) -> None:
        """Copies the decoder's modules. Its weights stay shared with the policy, but for the packed ones."""
        decoder = self._policy.decoder
        stand_ins: dict[int, object] = {id(tensor): tensor for tensor in decoder.parameters()}
        for module in decoder.modules():
            if type(module) is nn.Linear:
                self._packed.append(PackedLinear(module.weight, module.bias))
                stand_ins[id(module)] = self._packed[-1]
        self._decoder = copy.deepcopy(decoder, stand_ins)
        head = self._policy.head_over(None, temperature=1.0)
        self._full_head = PackedLinear(head.weight, head.bias)
        self._packed.append(self._full_head)


def _pages_within(cache_gb: float, page_bytes: int, max_context: int) -> int:
    pages = min(int((cache_gb or DEFAULT_CACHE_GB) * _GIB) // page_bytes, 2**31 - 1)  # tables hold int32
    if cache_gb and pages < max_context:
        needed = math.ceil(max_context * page_bytes / _GIB * 1e4) / 1e4
        raise UsageError(
            f"--kv-cache-gb {cache_gb:g} holds {pages} tokens, less than one context of {max_context}: "
            f"raise it to {needed:g} or lower --max-context-tokens"
        )
    return max(pages, max_context)
