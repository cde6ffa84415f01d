"""A researcher's file: one of each hook. While FAULT is set, the hook that it names fails as it says."""

import os
import random

import torch

calls = {}


def faulty(name, result):
    """FAULT is `hook:the calls that succeed first:raises|shape|nan`."""
    hook, after, how = os.environ.get("FAULT", "::").split(":")
    if hook != name:
        calls.pop(name, None)
        return result
    calls[name] = calls.get(name, 0) + 1
    if calls[name] <= int(after):
        return result
    if how == "raises":
        raise KeyError("oops")
    if name == "advantage":
        return result[1:] if how == "shape" else [[float("nan")] * len(each) for each in result]
    return None if name == "memory" else result[1:] if how == "shape" else result * torch.nan


def advantage(group):
    return faulty(
        "advantage", [[trial.episodes[-1].reward + row.episode for row in trial.rows] for trial in group]
    )


def loss(tokens):
    """It ties together all replies of a step."""
    centred = tokens.advantage - tokens.advantage.mean()
    return faulty("loss", -centred * (tokens.logp - tokens.old_logp).exp() + tokens.logp.mean() ** 2)


def memory(episode):
    return faulty("memory", f"[{'/'.join(row.action for row in episode.rows)} {episode.reward:+g}]")


def noise(group):
    return [[random.SystemRandom().gauss() for _ in trial.rows] for trial in group]


def stop_at_two(metrics):
    with open("heard.txt", "a") as file:
        print(metrics["iteration"], file=file)
    return metrics["iteration"] == 2


def sign(group):
    """Advantages whose size is not the rewards'."""
    return [[float(trial.episodes[-1].success) - 0.25] * len(trial.rows) for trial in group]
