"""A token and its log-prob from each row of logits."""

import torch

from bench.race import OURS, Work, kernel
from mage_kernels.logits import LogitTransform
from mage_kernels.sampling import sample


def test_sampling(race, setting):
    logits = 3 * setting.normal(*((128, 151936) if setting.on_gpu else (64, 49152)))
    keys = torch.randint(2**62, (len(logits),), device=setting.device)

    def plain():
        logp = logits.log_softmax(-1, dtype=torch.float32)
        return logp.gather(1, torch.multinomial(logp.exp(), 1))

    contenders = [
        kernel(OURS, lambda: sample(logits, keys, LogitTransform(), setting.kernels.sampling)),
        kernel("torch.multinomial", plain),
    ]
    race("sampling", contenders, Work(len(logits), bytes=logits.nbytes))
