"""A Llama-style layer for the sampler on a GPU, where a launch costs more than most of its steps."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mage_fast.model.attention import Attend
from mage_fast.model.llama_layer import Angles, LlamaLayer
from mage_fast.model.lora import adapters_of, base_of
from mage_kernels.linears import Remake


class JoinedProducts:
    """Linear layers that read the same input, as one product. Their adapters, kept apart, take two more."""

    def __init__(self, *layers: Any) -> None:
        bases = list(map(base_of, layers))
        self._weight = _joined([base.weight for base in bases])
        self._outputs, zeros = [base.out_features for base in bases], self._weight.new_zeros
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._bias = self._adapters = None
        if any(base.bias is not None for base in bases):
            self._bias = zeros(len(self._weight))
            parts = zip(self._bias.split(self._outputs), bases, strict=True)
            self._copies += [(part, base.bias.detach()) for part, base in parts if base.bias is not None]
        downs, ups, scale = adapters_of(layers)
        if downs:
            rank = len(downs[0])
            down, up = (
                zeros(rank * len(layers), self._weight.shape[1]),
                zeros(len(self._weight), rank * len(layers)),
            )
            diagonal = [rows.split(rank, 1)[number] for number, rows in enumerate(up.split(self._outputs))]
            self._copies += zip([*down.split(rank), *diagonal], [*downs, *ups], strict=True)
            self._adapters = down, up, scale
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """In place: CUDA graphs hold these addresses."""
        for copy, source in self._copies:
            copy.copy_(source)

    def __call__(self, x: Tensor, _: Remake | None) -> list[Tensor]:
        out = F.linear(x, self._weight, self._bias)
        if self._adapters is not None:
            down, up, scale = self._adapters
            out.addmm_(F.linear(x, down), up.T, alpha=scale)
        return list(out.split(self._outputs, 1))


class JoinedLayer(nn.Module):
    def __init__(self, layer: LlamaLayer) -> None:
        super().__init__()
        self._layer = layer
        self.hands_on_update = False  # to a next layer of this kind, whose norm then adds it

    def refresh(self) -> None:
        for products in self._layer.products:
            if isinstance(products, JoinedProducts):
                products.refresh()

    def forward(
        self,
        hidden: Tensor | tuple[Tensor, Tensor],
        *_: Any,
        position_embeddings: Angles,
        attend: Attend,
        **__: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        residual, earlier = hidden if isinstance(hidden, tuple) else (hidden[0], None)
        residual, update = self._layer.run(residual, earlier, position_embeddings, attend)
        return (residual, update) if self.hands_on_update else (residual + update)[None]


def _joined(weights: list[nn.Parameter]) -> Tensor:
    """The weights become parts of the result, so there is no second copy, and it follows every step."""
    first, rows = weights[0].detach(), sum(map(len, weights))
    storages = {weight.untyped_storage().data_ptr() for weight in weights}
    if len(storages) == 1 and all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(weights)):
        return first.as_strided((rows, first.shape[1]), first.stride())
    joined = torch.cat([weight.detach() for weight in weights])
    for weight, part in zip(weights, joined.split(list(map(len, weights))), strict=True):
        weight.data = part
    return joined
