"""The head and its loss, forward and backward, with entropy and clipping."""

import math
from itertools import accumulate

import torch
import torch.nn.functional as F

from bench.race import OURS, Work, kernel, unless_installed
from mage_kernels.head import Head, Objective, Targets, head_loss
from mage_kernels.head.fused import CHUNK_ROWS
from mage_kernels.head.reference import loss_of_logprobs
from mage_kernels.logits import LogitTransform


def stated_sizes(setting):
    """Rows, width and columns."""
    return (8192, 4096, 131072) if setting.on_gpu else (2048, 576, 49152)


class Inputs:
    def __init__(self, setting, rows, width, columns):
        self.hidden = setting.normal(rows, width).requires_grad_()
        self.weight = (setting.normal(columns, width) / math.sqrt(width)).requires_grad_()
        self.tokens = torch.randint(columns, (rows,), device=setting.device)
        advantage, noise = setting.normal(2, rows).float()
        self.objective = Objective(advantage, torch.full_like(noise, 0.001), noise - math.log(columns))
        self.work, self._backend = Work(rows, 6 * rows * width * columns), setting.kernels.head
        self._master = self.weight.detach().float().requires_grad_()

    def gradients(self, loss):
        return torch.autograd.grad(loss, (self.hidden, self.weight))

    def ours(self):
        """From fp32 master weights, and to an fp32 gradient, which no rival here does in 16 bits."""
        targets = Targets(torch.arange(len(self.tokens), device=self.tokens.device), self.tokens)
        head = Head(self._master, None, LogitTransform())
        loss = head_loss(self.hidden, head, targets, self.objective, self._backend).loss
        return torch.autograd.grad(loss, (self.hidden, self._master))

    @torch.no_grad()
    def bare_products(self):
        logits = self.hidden @ self.weight.T
        return logits @ self.weight, logits.T @ self.hidden

    def plain_loss(self):
        all_logp = (self.hidden @ self.weight.T).log_softmax(-1, dtype=torch.float32)
        logp, entropy = all_logp.gather(1, self.tokens[:, None])[:, 0], -(all_logp.exp() * all_logp).sum(1)
        return loss_of_logprobs(logp, entropy, self.objective).loss

    def linear_cross_entropy(self):
        """Per token, as clipping needs. It has no entropy."""
        logp = -F.linear_cross_entropy(self.hidden, self.weight, self.tokens, reduction="none")
        return self.gradients(loss_of_logprobs(logp.float(), torch.zeros_like(logp), self.objective).loss)

    def liger(self):
        """Plain cross-entropy: no entropy, no clipping."""
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as loss

        return self.gradients(loss(self.hidden, self.weight, self.tokens, chunk_mem_const=16))  # 4,096 rows


def test_head(race, setting):
    inputs = Inputs(setting, *(64, 32, 1024) if setting.size == "smoke" else stated_sizes(setting))
    compiled = torch.compile(inputs.plain_loss, backend="eager" if setting.size == "smoke" else "inductor")
    crawls = setting.why_torch_crawls
    too_old = None if hasattr(F, "linear_cross_entropy") else "not in this torch"
    contenders = [
        kernel(OURS, inputs.ours),
        kernel("bare matrix products", inputs.bare_products, crawls),
        kernel("eager torch", lambda: inputs.gradients(inputs.plain_loss()), crawls),
        kernel("torch.compile", lambda: inputs.gradients(compiled()), crawls),
        kernel("F.linear_cross_entropy", inputs.linear_cross_entropy, too_old or crawls),
        kernel("Liger", inputs.liger, unless_installed("liger_kernel") if setting.on_gpu else "needs a GPU"),
    ]
    race("head", contenders, inputs.work, rounds=3 if setting.size == "full" else 1)


def allocated_at_peak(work, device):
    """Bytes in tensors. The resident size would also count the holes that malloc happens to leave."""
    with torch.autograd.profiler.profile(
        use_device=device.type if device.type == "cuda" else None, profile_memory=True
    ) as profile:
        work()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def test_head_memory_stays_one_chunk(race, setting):
    """The rows fill two chunks and then four, so whole logits would grow by two chunks."""
    rows, width, columns = stated_sizes(setting)
    if setting.size == "smoke":
        width, columns = 32, 16384
    usual, larger = (Inputs(setting, count, width, columns) for count in (rows, 2 * rows))
    contenders = [kernel("as it is", usual.ours), kernel("twice the rows", larger.ours, work=larger.work)]
    race("growth: head", contenders, usual.work, rounds=1)
    peaks = [allocated_at_peak(inputs.ours, setting.device) for inputs in (usual, larger)]
    chunk = min(CHUNK_ROWS[setting.device.type], rows // 2) * columns * setting.dtype.itemsize
    assert peaks[0] > chunk / 2, "the gauge missed the logits"
    assert peaks[1] - peaks[0] < chunk / 2
