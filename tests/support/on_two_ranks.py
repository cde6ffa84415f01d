"""Run under torchrun: trains each command of a JSON object in turn, so that torch starts up only once."""

import json
import os
import random
import signal
import sys
from bdb import BdbQuit
from unittest import mock

import torch
import torch.distributed as dist

import hooks
from mage_fast import Step, api, train
from mage_fast.base import ranks
from mage_fast.model.policy import Policy
from mage_fast.sampler.inference import InferenceModel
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


def count_work(into):
    """Notes the tokens that this rank computes in each half, and each tensor that it exchanges."""

    def noting(owner, name, entry):
        function = getattr(owner, name)
        setattr(owner, name, lambda *given, **named: into.append(entry(*given)) or function(*given, **named))

    noting(InferenceModel, "compute", lambda _, tokens, *__: ("rollout", None, len(tokens)))
    noting(Policy, "forward", lambda _, tree, *__: ("update", None, len(tree.tokens)))
    for name in ("reduce", "broadcast", "all_reduce"):
        noting(dist, name, lambda tensor, *_, name=name: (name, tensor.dtype, tensor.numel()))


class UnevenWalks:
    """A task is a walk of 2 turns, or now and then of 24."""

    rules, max_turns = "Walk.", 24

    def reset(self, seed, split):
        self._turns = random.Random(seed).choice([2, 2, 2, 24])
        return self.restart()

    def restart(self):
        self._left = self._turns
        return self.step("left")

    def step(self, action):
        self._left -= 1
        return Step(f"{self._left} to go.", action == "left", self._left < 0, legal_actions=["left", "right"])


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


def runs_out_on_one_rank(name):
    """For a run named `short-N`: in the second iteration, rank 1 has no room for a pass over N tokens."""
    forward = Policy.forward

    def limited(policy, tree, *others):
        is_short = name.startswith("short-") and dist.get_rank() and os.path.exists(f"{name}/metrics.jsonl")
        if is_short and len(tree.tokens) > int(name[6:]):
            raise torch.OutOfMemoryError
        return forward(policy, tree, *others)

    return mock.patch.object(Policy, "forward", limited)


if __name__ == "__main__":
    gradients, work, outcomes = [], [], {}
    count_work(work)
    Optimiser._summed_gradients = keep_gradients(gradients)
    dist.init_process_group("gloo")
    for name, flags in json.loads(sys.argv[1]).items():
        gradients.clear()
        work.clear()
        os.environ["FAULT"] = name if ":" in name else "::"  # for hooks.py
        try:
            with runs_out_on_one_rank(name):
                train.main(f"{flags} --out {name}".split())
        except BaseException as error:
            outcomes[name] = repr(error)
        else:
            outcomes[name], outcomes[f"work of {name}"] = list(gradients), list(work)
    api.train(
        api.Config(groups=2, eval_trials=0, device="cpu", out="listened"),
        None if dist.get_rank() else hooks.stop_at_two,
    )
    torch.save(outcomes, f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()
