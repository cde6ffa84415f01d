"""A command's worst iteration on a GPU, traced: the product's own code on hollow tensors."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from bench.hollow import HollowTensors, Place
from bench.workloads import random_tokens
from mage_fast import train
from mage_fast.base import ranks
from mage_fast.memory.machine import machine_for
from mage_fast.memory.planner import MemoryPlan
from mage_fast.model import loading, offload
from mage_fast.model.precision import matrices_loaded_in
from mage_fast.model.tiny import tiny_tokenizer
from mage_fast.records import Asking, CreditedRow, Request, Row, Sampling, StopReason
from mage_fast.rollout.engine import run_trials
from mage_fast.run import assembly, launch, saving
from mage_fast.run.fitting import fit_into_memory
from mage_fast.run.plan import Plan
from mage_fast.store import tensor_files
from mage_fast.store.claiming import open_run
from mage_kernels import product
from mage_kernels.backend import BY_BACKEND
from mage_kernels.head import fused

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
QWEN3 = {"0.6B": (1024, 3072, 28, 16), "4B": (2560, 9728, 36, 32), "8B": (4096, 12288, 36, 32)}
_TOKENS = 151_669  # in Qwen3's tokenizer, which has fewer than its head has rows
_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_GPU = torch.device("cuda")
Result = TypeVar("Result")


class Trace(NamedTuple):
    plan: MemoryPlan
    peaks: dict[str, Counter[Place]]  # bytes of tensors, by phase

    def peak(self, place: Place) -> int:
        return max(peaks[place] for peaks in self.peaks.values())


def save_shape(size: str, folder: Path) -> Path:
    """The config of a Qwen3, and a tokenizer that stands in for its own. There are no weights."""
    shared = {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 40960,
        "dtype": "bfloat16",
    }
    sizes: dict[str, Any] = dict(zip(_SIZES, QWEN3[size], strict=True))
    AutoConfig.for_model("qwen3", **sizes, **shared, tie_word_embeddings=size != "8B").save_pretrained(folder)
    tokenizer = tiny_tokenizer([])
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def trace(command: list[str], card_gb: float, rank_count: int, out: Path) -> Trace:
    """`command` is what follows `mage_fast.train`. With several ranks, this is the leading one."""
    return on_a_card(_iteration, command, card_gb, rank_count, out)


def on_a_card(
    work: Callable[[Plan, HollowTensors], Result],
    command: list[str],
    card_gb: float,
    rank_count: int,
    out: Path,
) -> Result:
    """Runs the command with `work` in place of its training."""
    results = []
    with HollowTensors() as tensors, ExitStack() as stack:
        for stand_in in (*_of_the_card(tensors, card_gb), *_of_the_files(tensors), *_of_ranks(rank_count)):
            stack.enter_context(stand_in)
        with patch.object(train, "train_plan", lambda plan: results.append(work(plan, tensors))):
            train.main(
                [
                    *command,
                    "--updates-per-iteration",
                    "1",
                    "--device",
                    "cpu",
                    "--precision",
                    "bf16",
                    "--out",
                    str(out),
                ]
            )
    return results[0]


def _iteration(plan: Plan, tensors: HollowTensors) -> Trace:
    with launch._started(plan) as (parts, display), open_run(plan.draft.config.out, False) as folder:
        memory, state = parts.memory, assembly.start_algorithm(plan, parts, display.warn_once).state
        saver, context = saving.Saver(plan, parts, state, folder, display), memory.job.context
        peaks = {"loading": tensors.peaks_since_last()}

        def ask(length: int, trial: int) -> Asking[None]:
            yield Request(random_tokens(length, str(trial)), trial, 0, max_tokens=2)

        lengths = [context - 2] + [1] * (memory.job.trials - 1)
        evaluation = Sampling(0.7, 0.8, 20)  # which copies the logits
        for some in (lengths[:1], lengths):
            run_trials(parts.sampler, map(ask, some, range(len(some))), evaluation)
        peaks["rollout"] = tensors.peaks_since_last()

        parts.sampler.release_memory()
        tensors.peaks_since_last()
        # The first pass makes the gradients. The others are the largest that recompute least, and most.
        sizes = sorted({max(memory.fitting_tokens[:1], default=0), memory.longest_pass} - {0})
        sizes = [memory.micro_batch_tokens, *(min(size, memory.longest_pass) for size in sizes)]
        rows = [all_reply(number, size) for number, size in enumerate(sizes)]
        stats = state.learners["policy"].update(rows, iteration=1)
        assert (stats.update_tokens > context, state.steps_taken) == (True, 1)
        parts.sampler.weights_changed()
        peaks["update"] = tensors.peaks_since_last()

        saver.iteration_ended(1)
        for share_lost in (0.0, 1.0):  # an export in each precision
            with patch("mage_fast.model.exported_weights._share_lost", lambda *_, lost=share_lost: lost):
                saver.save_end()
        return Trace(memory, peaks | {"saving": tensors.peaks_since_last()})


def all_reply(first_token: int, tokens: int) -> CreditedRow:
    """A path on which every token has a loss."""
    row = Row(
        kind="play",
        episode=0,
        anchor="",
        prompt_ids=(first_token,),
        reply_ids=random_tokens(tokens, "reply"),
        logprobs=(0.0,) * tokens,
        allowed_ids=None,
        reply="",
        stop_reason=StopReason.STOP,
        action=None,
        valid=True,
    )
    return CreditedRow(row, group=0, advantage=1.0)


def _of_the_card(tensors: HollowTensors, card_gb: float) -> Iterator[Any]:
    from triton.runtime.jit import KernelInterface

    def fit(plan: Any, settings: Any, source: Any, on: Any, *others: Any) -> MemoryPlan:
        return fit_into_memory(plan, settings, source, replace(on, device=_GPU), *others)

    def choose_kernels(policy: Any, *_: object) -> None:
        """As without nvcc."""
        policy.kernels = BY_BACKEND["triton"]._replace(sampling="triton", dtype=torch.bfloat16)

    def move(model: nn.Module, _: object) -> None:
        for tensor in (*model.parameters(), *model.buffers()):
            tensors.put(tensor, "card")

    def to_host(tensor: Tensor, copy: bool = False) -> Tensor:
        with tensors.on_host():
            return tensor.clone() if copy or tensors.place_of(tensor) != "host" else tensor

    def offloaded(shapes: Any, _: object) -> list[Tensor]:
        with tensors.on_host():
            return list(map(torch.empty, shapes))

    yield patch.object(assembly, "machine_for", lambda *_: machine_for(_GPU, card_gb, is_here=False))
    yield patch.object(assembly, "fit_into_memory", fit)
    yield patch.object(assembly, "choose_policy_kernels", choose_kernels)
    yield patch.object(KernelInterface, "__getitem__", lambda *_: _nothing)
    yield patch.object(PreTrainedModel, "to", move)
    yield _everywhere(product.wide_product, _widening_nothing)
    yield patch.dict(fused.CHUNK_ROWS, cpu=fused.CHUNK_ROWS["cuda"])
    yield _everywhere(offload.to_host, to_host)
    yield _everywhere(offload.offloaded, offloaded)


def _of_the_files(tensors: HollowTensors) -> Iterator[Any]:
    def read(name: str, narrow: torch.dtype) -> PreTrainedModel:
        with torch.device("meta"), matrices_loaded_in(narrow):
            config = AutoConfig.from_pretrained(name)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
        with tensors.on_host():
            for weight in list(model.parameters()):
                torch.utils.swap_tensors(weight, nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype)))
            model.model.rotary_emb = type(model.model.rotary_emb)(config)
        return model

    yield patch.object(loading, "_read", read)
    yield patch.object(loading, "_stored_dtype", lambda source: source.declared_dtype)
    yield patch.object(loading, "_vocabulary", lambda _: _TOKENS)
    yield patch.object(saving, "_inputs", lambda *_: {})  # it would hash gigabytes of zeros
    yield patch.object(tensor_files, "save_file", lambda _, path: path.touch())
    yield patch.object(tensor_files, "read_index", lambda *_: {})
    yield patch.object(tensor_files, "all_shapes", lambda _: {})
    yield patch.object(
        PreTrainedModel, "save_pretrained", lambda model, to, **_: model.config.save_pretrained(to)
    )
    yield patch.object(loading.LoadedModel, "save_adapter", _nothing)


def _of_ranks(count: int) -> Iterator[Any]:
    """The others hold what this one does, and it gets all the passes. Their exchanges work in place."""
    yield patch.object(ranks, "count", lambda: count)
    yield patch.object(ranks, "gather", lambda own: [own] * count)
    yield patch("torch.distributed.is_initialized", lambda: count > 1)
    yield patch("mage_fast.update.batches.split_evenly", lambda sequences, _: [sequences])
    for name in ("add_up_at_owners", "copy_from_owners"):
        yield patch.object(ranks, name, _nothing)


@contextmanager
def _everywhere(function: Callable[..., Any], stand_in: Callable[..., Any]) -> Iterator[None]:
    """In each module that has imported it."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if (
                name.startswith(("mage_fast.", "mage_kernels."))
                and vars(module).get(function.__name__) is function
            ):
                stack.enter_context(patch.object(module, function.__name__, stand_in))
        yield


def _widening_nothing(left: Tensor, right: Tensor, *, out: Tensor, **_: object) -> None:
    """One product, as CUDA's is."""
    torch.mm(left, right, out=out.view(left.dtype)[:, : out.shape[1]])


def _nothing(*_: object, **__: object) -> None:
    pass
