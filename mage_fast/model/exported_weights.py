"""The weights of an export: with LoRA merged, and in their source's precision unless that loses training."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mage_fast.model.loading import LoadedModel
from mage_fast.model.lora import adapted_layers, adapters_change
from mage_fast.model.offload import paging_out, to_host
from mage_fast.model.precision import sample_of
from mage_fast.settings.config import ExportPrecision

MOST_LOST = 0.02  # of what training has changed
_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class ExportedWeights(NamedTuple):
    tensors: dict[str, Tensor]  # on the host, under plain transformers' names
    dtype: torch.dtype


@torch.no_grad()
def exported_weights(
    loaded: LoadedModel, masters: Mapping[str, Tensor], wanted: ExportPrecision, say: Callable[[str], None]
) -> ExportedWeights:
    """`masters` stand for the policy's weights of those names. The live model is left as it is."""
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}.get(wanted, loaded.stored_dtype)
    if dtype != torch.float32 and not (lost := _share_lost(loaded, masters, dtype)) <= MOST_LOST:
        loss = f"{_NAMES[dtype]} rounds away {min(1.0, lost):.0%} of what training has changed"
        if wanted == "auto":
            dtype = torch.float32
            say(f"in fp32, since its source's {loss}. --export-precision source accepts that")
        else:
            say(f"as asked, although {loss}. The checkpoint has all of it")
    tensors: dict[str, Tensor] = {}
    for names, weight in _exact_weights(loaded, masters):
        initial = loaded.initial.get(names[0])
        # A 16-bit source may hold a few weights in fp32, and it will have its reasons.
        was_wider = initial is not None and not torch.equal(initial.to(loaded.stored_dtype), initial)
        if weight.is_floating_point():
            weight = weight.to(torch.float32 if was_wider else dtype)
        tensors |= dict.fromkeys(names, to_host(weight))
    return ExportedWeights(tensors, dtype)


def _share_lost(loaded: LoadedModel, masters: Mapping[str, Tensor], dtype: torch.dtype) -> float:
    """How far the rounded weights fall short of the exact ones, along the way that training has taken them.

    Rounding sends a change far below the type's spacing back to 0. To a larger one it only adds noise.
    """
    kept = whole = 0.0
    for names, weight in _exact_weights(loaded, masters):
        if (initial := loaded.initial.get(names[0])) is not None:
            now, stands_for = sample_of(weight), weight.numel() / len(initial)
            change, rounded_change = now - initial, now.to(dtype).float() - initial.to(dtype).float()
            kept += stands_for * (change.double() @ rounded_change.double()).item()
            whole += stands_for * change.double().square().sum().item()
    return abs(1 - kept / whole) if whole else 0.0


def _exact_weights(loaded: LoadedModel, masters: Mapping[str, Tensor]) -> Iterator[tuple[list[str], Tensor]]:
    """One at a time. Tied weights come once, with all their names."""
    policy, model = loaded.policy, loaded.model
    exact = {policy.get_parameter(name): each for name, each in {**policy.unrounded, **masters}.items()}
    adapted = {layer.base_layer.weight: layer for layer in adapted_layers(model)}
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if ".lora_" not in name:
            names.setdefault(tensor, []).append(name.replace(".base_layer.", "."))
    for tensor, its_names in paging_out(names.items()):
        weight = exact.get(tensor, tensor).detach()  # type: ignore[call-overload]
        if tensor in adapted:
            weight = weight.to(policy.device) + adapters_change(adapted[tensor])
        yield its_names, weight
