"""`--exploration`, `--tree-baseline`, `--prose-kl` and `--optimiser muon`, each against docs/method.md."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from flat_rows import (
    REFLECTION_BONUS,
    UPDATE,
    assert_same_gradient,
    flat_loss,
    make_row,
    random_rows,
    reasoning_rows,
)
from kernel_inputs import relative_error
from mage_fast.base.errors import UsageError
from mage_fast.records import CreditedRow
from mage_fast.update.batches import less_tree_baseline, row_of_each_token
from mage_fast.update.learner import Learner
from mage_fast.update.muon import muon_step
from mage_fast.update.step_loss import linearise
from resolving import row_with
from running import read, run
from small_models import policy_and_original


def baselined(rows):
    """Each sampled token's advantage, by comparing every pair."""
    drawn = [
        ((each.row.prompt_ids, each.row.reply_ids[:at]), each.advantage)
        for each in rows
        for at in each.row.sampled_positions()
    ]
    alike = [[other for there, other in drawn if there == here] for here, _ in drawn]
    return [own - (sum(all_) - own) / len(all_) for (_, own), all_ in zip(drawn, alike, strict=True)]


def test_the_tree_baseline_compares_only_tokens_that_follow_the_same_ones():
    rng = random.Random(0)
    rows = [
        CreditedRow(
            row_with(
                tuple(rng.choices((0, 1), k=size)),
                prompt_ids=rng.choice([(0,), (0, 1), (1, 0)]),
                allowed_ids=rng.choice([None, tuple(rng.choices([(0, 1), (1,)], k=size))]),
            ),
            0,
            advantage=rng.gauss(3, 1),
        )
        for size in rng.choices((1, 2, 4), k=60)
    ]
    weights = torch.tensor([each.advantage for each in rows], dtype=torch.float64)[row_of_each_token(rows)]
    assert less_tree_baseline(rows, weights).tolist() == pytest.approx(baselined(rows))


@pytest.mark.parametrize("budget", [4096, 1])
def test_the_gradient_has_the_baseline_and_all_but_exploration_in_the_unit(backend, budget):
    policy, original = policy_and_original("llama", backend)
    settings = replace(UPDATE, exploration=0.3, tree_baseline=True, kl_coef=0.5, micro_batch_tokens=budget)
    learner, initial = Learner(policy, settings, "clipped", REFLECTION_BONUS), copy.deepcopy(original)
    with torch.no_grad():
        for ours, theirs in zip(policy.parameters(), original.parameters(), strict=True):
            theirs.copy_(ours.add_(0.1 * torch.randn_like(ours)))
    rng = random.Random(0)
    rows = [make_row(original, rng, (4, n % 3), (n % 2,), ((0, 1, 2),)) for n in range(10)]
    learner.backward(rows, 1, unit=4.0)
    plain = [replace(each, advantage=value / 4) for each, value in zip(rows, baselined(rows), strict=True)]
    flat_loss(
        original, plain, replace(UPDATE, entropy_coef=0.2 / 4 + 0.3, kl_coef=0.5 / 4), initial
    ).backward()
    for ours, theirs in zip(policy.parameters(), original.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-4


@pytest.mark.parametrize(("kl_coef", "budget"), [(0, 4096), (0, 1), (0.5, 4096)])
def test_the_prose_kl_falls_on_free_tokens_and_on_no_choice(backend, kl_coef, budget):
    policy, original = policy_and_original("llama", backend)
    settings = replace(UPDATE, prose_kl=2.0, kl_coef=kl_coef, micro_batch_tokens=budget)
    learner, initial = Learner(policy, settings, "clipped", REFLECTION_BONUS), copy.deepcopy(original)
    with torch.no_grad():
        for ours, theirs in zip(policy.parameters(), original.parameters(), strict=True):
            theirs.copy_(ours.add_(0.03 * torch.randn_like(ours)))
    rows, flat = reasoning_rows(original, 0), {"reference": initial, "reflection_bonus": REFLECTION_BONUS}
    assert assert_same_gradient(policy, original, rows, settings, learner, **flat).kl > 1e-3


def test_a_users_loss_gets_the_methods_advantages_and_then_the_same_treatment():
    def likelihood(rows, logp):
        advantages = logp.new_tensor([each.advantage for each in rows])[row_of_each_token(rows)]
        return linearise(lambda logp: -(advantages * logp).mean(), logp)

    gradients = []
    for loss in ("likelihood", likelihood):
        policy, original = policy_and_original("llama", "native")
        learner = Learner(policy, replace(UPDATE, exploration=0.3, tree_baseline=True), loss)
        learner.backward(random_rows(original, 0), 1, unit=0.01)
        gradients.append(torch.cat([weight.grad.flatten() for weight in policy.parameters()]))
    assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (32, 32)])
def test_muon_steps_as_torchs_does_but_for_its_rounding(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, momentum, theirs = start.clone(), torch.zeros(shape), torch.nn.Parameter(start.clone())
    # Its steps have a root mean square of 0.2 times the rate.
    optimiser = torch.optim.Muon([theirs], 0.025, 0.04, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        theirs.grad = torch.randn(shape)
        muon_step(ours, theirs.grad, momentum, lr=0.01, weight_decay=0.1)
        optimiser.step()
    assert (ours - theirs).norm() < 0.03 * (ours - start).norm()


def test_muon_leaves_a_matrix_with_no_gradient_where_it_is():
    weight = torch.ones(3, 5)
    muon_step(weight, torch.zeros(3, 5), torch.zeros(3, 5), lr=1, weight_decay=0)
    assert weight.eq(1).all()


def test_muon_takes_the_layers_matrices_and_adamw_the_rest():
    moved = {}
    for name in ("adamw", "muon"):
        policy, original = policy_and_original("qwen2", "native")
        Learner(policy, replace(UPDATE, optimiser=name)).update(random_rows(original, 0), 1)
        moved[name] = dict(policy.named_parameters())
    differing = {name for name, weight in moved["muon"].items() if not weight.equal(moved["adamw"][name])}
    assert differing == {name for name in moved["muon"] if name.endswith("_proj.weight")}


@pytest.mark.usefixtures("in_an_empty_folder")
@pytest.mark.parametrize("algo", ["mage", "rloo"])
def test_the_defaults_train_alike_whatever_the_size_of_the_rewards(algo):
    """The outcome is hidden, as it would spell the reward out."""
    flags, scales = f"--algo {algo} --env bandit --no-show-outcome --iterations 4", (1, 2**-10, 2**10)
    usual, *others = [run(f"{flags} --env-option scale={scale}", str(scale)) for scale in scales]
    weights = load_file(f"{usual}/model/model.safetensors")
    for out in others:
        torch.testing.assert_close(load_file(f"{out}/model/model.safetensors"), weights, rtol=0, atol=0)
    assert all(line["grad_norm"] > 0.01 for line in read(f"{usual}/metrics.jsonl"))


@pytest.mark.usefixtures("in_an_empty_folder")
@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ("", (0, 0.4, True, "muon")),
        ("--env lock --exploration 0.2", (0, 0.2, True, "muon")),
        ("--entropy-coef 2", (2, 0, False, "adamw")),
        ("--entropy-coef 2 --exploration 0.2", (2, 0.2, True, "muon")),
        ("--exploration 0", (0, 0, True, "muon")),
        ("--memory reflection", (0, 0.1, False, "adamw")),
        ("--actions text", (0.001, 0, False, "adamw")),
        ("--algo sft --env tictactoe", (0, 0, False, "adamw")),
    ],
)
def test_a_bonus_in_the_rewards_units_brings_the_papers_arithmetic(flags, chosen):
    config = read(run(f"{flags} --iterations 0") + "/config.json")
    assert tuple(map(config.get, ("entropy_coef", "exploration", "tree_baseline", "optimiser"))) == chosen


@pytest.mark.usefixtures("in_an_empty_folder")
def test_rewards_that_all_tie_are_not_blown_up():
    lines = read(run("--env toy_envs:Constant --env-option pays=-1000 --iterations 3") + "/metrics.jsonl")
    assert all(line["reward_deviation"] == 0 and line["grad_norm"] < 5 for line in lines)


@pytest.mark.usefixtures("in_an_empty_folder")
@pytest.mark.parametrize("flags", ["--exploration 0.1", "--tree-baseline", "--prose-kl 1"])
def test_imitation_refuses_what_needs_rewards(flags):
    with pytest.raises(UsageError, match="is for learning from rewards"):
        run(f"--algo sft --env tictactoe {flags}")
