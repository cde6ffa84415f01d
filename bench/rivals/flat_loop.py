"""The papers' data flow, as we re-implemented it in plain transformers. It is not the authors' code.

It calls `generate` once per turn, keeps one row per call, rescores the rows, and trains on micro-batches of
rows sorted by length, with logits on the replies alone. In bf16 it has 16-bit weights beside fp32 masters, as
under FSDP, which saves autocast's copies.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from bench.setting import Setting
from bench.workloads import Workload
from mage_fast.records import CreditedRow, Reply, Request
from mage_kernels.head import Objective
from mage_kernels.head.reference import loss_of_logprobs

Batch = list[CreditedRow]
_MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 4096}  # enough for the matrix products' full rate


def generate(model: Any, prompts: Tensor, length: int, **options: Any) -> Tensor:
    """Plain sampling of exactly `length` tokens."""
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)
    mask = torch.ones_like(prompts)
    return model.generate(prompts, attention_mask=mask, max_new_tokens=length, **options)[
        :, prompts.shape[1] :
    ]


class FlatLoop:
    def __init__(self, setting: Setting, workload: Workload) -> None:
        self._setting, self._update = setting, setting.settings(workload).algorithm.update
        self.model: Any = setting.new_model("sdpa")
        self._masters = {weight: weight.detach() for weight in self.model.parameters()}
        for weight in self._masters:
            weight.data, weight.grad_dtype = weight.data.to(setting.dtype), torch.float32
        if self._update.gradient_checkpointing:
            self.model.gradient_checkpointing_enable()
            self.model.train()
        self._optimiser = torch.optim.AdamW(self._masters.values(), self._update.lr, fused=True)

    def roll_out(self, workload: Workload) -> list[CreditedRow]:
        return workload.credited(workload.play_in_step(self._answer))

    def warm_up(self, rows: list[CreditedRow]) -> None:
        """One row makes Adam's state, and then the largest micro-batch grows the heap."""
        batches = sorted(self._micro_batches(rows), key=lambda batch: len(batch) * sum(_lengths(batch[0])))
        self.update(batches[0][:1])
        self.update(batches[-1])

    def update(self, rows: list[CreditedRow]) -> None:
        self.backward(rows)
        for weight, master in self._masters.items():
            master.grad, weight.grad = weight.grad, None
        torch.nn.utils.clip_grad_norm_(self._masters.values(), 1.0)
        self._optimiser.step()
        self._optimiser.zero_grad()
        if self._setting.dtype != torch.float32:
            for weight, master in self._masters.items():
                weight.data.copy_(master)

    def backward(self, rows: list[CreditedRow]) -> None:
        batches, tokens = list(self._micro_batches(rows)), sum(_lengths(row)[1] for row in rows)
        with torch.no_grad():
            old = [all_logp.gather(1, ids[:, None])[:, 0] for all_logp, ids in map(self._score, batches)]
        for batch, old_logp in zip(batches, old, strict=True):
            all_logp, ids = self._score(batch)
            advantage = old_logp.new_tensor([row.advantage for row in batch]).repeat_interleave(
                len(ids) // len(batch)
            )
            objective = Objective(advantage, torch.full_like(advantage, self._update.entropy_coef), old_logp)
            entropy = -(all_logp.exp() * all_logp).sum(1)
            result = loss_of_logprobs(all_logp.gather(1, ids[:, None])[:, 0], entropy, objective)
            (result.loss / tokens).backward()

    def _answer(self, requests: list[Request]) -> list[Reply]:
        """In these workloads a turn's prompts are equally long, so nothing is padded."""
        replies = []
        room = self._setting.cache_tokens // (len(requests[0].prompt) + requests[0].max_tokens)
        prompts = torch.tensor([tuple(request.prompt) for request in requests], device=self._setting.device)
        for part in prompts.tensor_split(-(-len(prompts) // room)):
            replies += generate(self.model, part, requests[0].max_tokens).tolist()
        return [Reply(tuple(ids), (0.0,) * len(ids), None, False) for ids in replies]

    def _micro_batches(self, rows: list[CreditedRow]) -> Iterator[Batch]:
        for lengths, alike in groupby(sorted(rows, key=_lengths), _lengths):
            group, size = list(alike), max(1, _MICRO_BATCH_TOKENS[self._setting.device.type] // sum(lengths))
            parts = -(-len(group) // size)
            yield from (group[part::parts] for part in range(parts))

    def _score(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Log-probs at each reply token, [tokens, vocabulary], and the tokens that were sampled."""
        device, reply = self._setting.device, _lengths(batch[0])[1]
        ids = torch.tensor([(*each.row.prompt_ids, *each.row.reply_ids) for each in batch], device=device)
        logits = self.model(input_ids=ids[:, :-1], logits_to_keep=reply, use_cache=False).logits
        return logits.flatten(0, 1).log_softmax(-1, dtype=torch.float32), ids[:, -reply:].flatten()


def _lengths(credited: CreditedRow) -> tuple[int, int]:
    return len(credited.row.prompt_ids), len(credited.row.reply_ids)
