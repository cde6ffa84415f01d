"""Run under torchrun: trains each command of a JSON object in turn, so that torch starts up only once."""

import json
import os
import signal
import sys
from bdb import BdbQuit

import torch
import torch.distributed as dist

import hooks
from mage_fast import api, train
from mage_fast.base import ranks
from mage_fast.update.optimiser import Optimiser
from toy_envs import Doors


def keep_gradients(into):
    """Returns an `Optimiser._summed_gradients` that also notes the whole gradient."""
    summed = Optimiser._summed_gradients

    def noting(optimiser):
        own = summed(optimiser)
        whole = {name: each.clone() for part in ranks.gather(own) for name, each in part.items()}
        into.append([whole[name] for name in sorted(whole)])
        return own

    return noting


class FailsOnOneRank(Doors):
    def __init__(self, fault: str = ""):
        super().__init__()
        self._fault = fault

    def step(self, action):
        if os.environ.get("RANK") == "1" and os.path.exists(f"{self._fault}/metrics.jsonl"):
            if self._fault == "raises":
                raise RuntimeError("the door is stuck")
            if self._fault == "quits":
                raise BdbQuit("the debugger was left")
            signal.raise_signal(signal.SIGTERM)
        return super().step(action)


if __name__ == "__main__":
    gradients, outcomes = [], {}
    Optimiser._summed_gradients = keep_gradients(gradients)
    dist.init_process_group("gloo")
    for name, flags in json.loads(sys.argv[1]).items():
        gradients.clear()
        os.environ["FAULT"] = name if ":" in name else "::"  # for hooks.py
        try:
            train.main(f"{flags} --out {name}".split())
        except BaseException as error:
            outcomes[name] = repr(error)
        else:
            outcomes[name] = list(gradients)
    api.train(
        api.Config(groups=2, eval_trials=0, device="cpu", out="listened"),
        None if dist.get_rank() else hooks.stop_at_two,
    )
    torch.save(outcomes, f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()
