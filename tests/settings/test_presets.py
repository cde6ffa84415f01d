import pytest

from chat_templates import STRIPS_THINKING
from mage_fast.run.plan import make_plan
from mage_fast.settings.config import Config
from mage_fast.settings.defaults import Draft
from mage_fast.settings.facts import ModelFacts
from mage_fast.settings.presets import PRESETS
from resolving import resolved_draft
from running import ending, read, run, ship

QWEN3_4B = ModelFacts(is_tiny=False, width=2560, has_chat_template=True, context_limit=40960)
COLUMNS = (
    "iterations max_turns max_reply_tokens episode_gamma invalid_penalty length_penalty kl_coef reward_scale"
)
PAPERS = {
    "mage-kuhn": (150, 6, 8192, 0.6, 2.0, 2.0, 0.1, 5),
    "mage-tictactoe": (150, 8, 3072, 0.6, 0.5, 2.0, 0.1, 1),
    "mage-sokoban": (300, 7, 4096, 0.9, 0.5, 1.0, 0, 1),
    "lamer-sokoban": (300, 7, 1024, 0.9, 0.5, 0, 0, 1),
    "lamer-minesweeper": (300, 7, 1024, 0.6, 0.5, 0, 0, 1),
    **dict.fromkeys(("mage-webshop", "lamer-webshop"), (150, 12, 1024, 0.6, 0.5, 0, 0, 1)),
    **dict.fromkeys(("mage-alfworld", "lamer-alfworld"), (150, 10, 1024, 0.6, 0.5, 0, 0, 1)),
}
EACH = [pytest.param(name, marks=[pytest.mark.engines] if "alfworld" in name else []) for name in PAPERS]


def resolved(preset, **chosen):
    return resolved_draft(QWEN3_4B, PRESETS[preset], **chosen).config


@pytest.mark.parametrize("preset", EACH)
def test_a_preset_has_its_papers_settings(preset):
    config, (algo, env) = resolved(preset), preset.split("-")
    groups = 8 if env in ("webshop", "alfworld") else 16
    expected = dict(zip(COLUMNS.split(), PAPERS[preset], strict=True)) | {
        "model": "Qwen/Qwen3-4B",
        "algo": algo,
        "env": env,
        "thinking": algo == "mage",
        "actions": "text",
        "memory": "reflection",
        "stop_on_success": True,
        "keep_reasoning": False,
        "groups": groups,
        "group_size": 8,
        "episodes": 3,
        "updates_per_iteration": 32,
        "eval_episodes": 10 if env == "alfworld" else 3,
        "lr": 1e-6,
        "entropy_coef": 0.001,
        "exploration": 0,
        "tree_baseline": False,
        "optimiser": "adamw",
        "weight_decay": 0.01,
        "temperature": 1,
        "decay_iterations": 0,
        "max_context_tokens": 32768,
        "eval_trials": 128,
        "divide_by_std": False,
        "step_gamma": 0.95,
    }
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("chosen", "steps"),
    [({"groups": 2}, 8), ({"groups": 12}, 24), ({"groups": 64}, 64), ({"algo": "sft"}, 16)],
)
def test_a_presets_steps_follow_its_groups(chosen, steps):
    assert resolved("mage-sokoban", **chosen).updates_per_iteration == steps


SMOL = ModelFacts(False, 576, True)
TUNED = ("optimiser", "tree_baseline", "lr", "exploration", "prose_kl", "groups", "iterations")


@pytest.mark.parametrize(
    ("preset", "chosen", "values"),
    [
        ("smol-kuhn", {}, ("adamw", False, 4e-5, 0.3, 0, 18, 100)),
        ("smol-kuhn", {"lora_rank": 16}, ("muon", True, 1.5e-3, 0.3, 0, 18, 100)),
        ("smol-kuhn", {"lora_rank": 16, "entropy_coef": 2}, ("adamw", False, 4e-4, 0, 0, 18, 100)),
        ("smol-kuhn", {"lora_rank": 16, "reasoning_tokens": 4}, ("muon", True, 1.2e-3, 0.35, 0.2, 36, 120)),
        ("smol-notes", {}, ("muon", True, 1.2e-3, 0.35, 0.2, 16, 30)),
        ("smol-notes", {"env": "kuhn"}, ("muon", True, 1.2e-3, 0.35, 0.2, 36, 120)),
        ("smol-notes", {"env": "toy_envs:Doors"}, ("muon", True, 1.2e-3, 0.35, 0.2, 36, 120)),
        ("smol-notes", {"lora_rank": 0}, ("adamw", False, 3e-5, 0.1, 0, 16, 150)),
        ("smol-notes", {"actions": "text"}, ("adamw", False, 1e-5, 0, 0, 16, 150)),
    ],
)
def test_a_small_model_gets_the_values_that_were_measured(preset, chosen, values):
    config = resolved_draft(SMOL, PRESETS[preset], **chosen).config
    assert tuple(getattr(config, name) for name in TUNED) == values


def test_a_users_prompts_go_on_top_of_a_presets():
    theirs = {"system": "Play well.", "reflect": "Note"}
    config = resolved_draft(SMOL, PRESETS["smol-notes"], prompts=theirs).config
    assert config.prompts == {"rounds": PRESETS["smol-notes"]["prompts"]["rounds"], **theirs}


@pytest.mark.usefixtures("in_an_empty_folder")
def test_the_notes_preset_resumes_and_is_evaluated_with_its_notes_blanked():
    ship(STRIPS_THINKING)
    flags = "smol-notes --model shipped --warmup-iterations 1 --eval-trials 8"
    run(f"{flags} --iterations 3", "unbroken")
    run(flags)
    run(f"{flags} --iterations 3 --resume")
    assert ending("run") == ending("unbroken")
    assert read("run/metrics.jsonl")[-1]["kl"] > 0
    assert read("run/eval.json")["without"].keys() == {"memory", "notes"}


def test_only_lamer_holds_out_kinds_of_household_task():
    assert PRESETS["lamer-alfworld"]["env_option"] == {"task_types": "pick,look,clean,heat"}
    assert "env_option" not in PRESETS["mage-alfworld"]


@pytest.mark.parametrize(
    ("chosen", "actions"), [({}, "text"), ({"model": "tiny"}, "choice"), ({"actions": "choice"}, "choice")]
)
def test_a_list_that_makes_the_task_easier_is_labelled_and_no_default(chosen, actions):
    plan = make_plan(Draft(Config(**{"env": "webshop", "model": "some/model"} | chosen)))
    assert (plan.draft.config.actions, "The searches are given" in plan.env.caveat) == (
        actions,
        actions == "choice",
    )


def test_one_flag_turns_a_preset_into_its_baseline():
    config = resolved("lamer-sokoban", algo="gigpo")
    assert (config.episodes, config.group_size, config.memory, config.eval_episodes) == (1, 24, "none", 3)
    assert resolved("mage-tictactoe", algo="sft").kl_coef == 0


@pytest.mark.parametrize("chosen", [{"actions": "choice"}, {"prompt_format": "plain"}, {"algo": "sft"}])
def test_a_presets_thinking_gives_way_where_a_run_cannot_think(chosen):
    assert resolved("mage-sokoban", **chosen).thinking is False


@pytest.mark.usefixtures("in_an_empty_folder")
@pytest.mark.parametrize("model", ["tiny", "shipped"])
@pytest.mark.parametrize("preset", EACH)
def test_a_preset_runs_with_a_small_model_and_small_sizes(preset, model):
    ship(STRIPS_THINKING)
    # ALFWorld's evaluation loads a dozen games, so it runs once.
    tested = 2 if "alfworld" not in preset or (preset, model) == ("lamer-alfworld", "shipped") else 0
    sizes = "--groups 2 --group-size 2 --iterations 1 --max-reply-tokens 4 --max-turns 2 --eval-episodes 3"
    out = run(f"{preset} --model {model} --env-workers 0 --eval-trials {tested}", sizes=sizes)
    assert read(f"{out}/config.json")["thinking"] == (model == "shipped" and preset.startswith("mage"))
    assert read(f"{out}/metrics.jsonl")[0]["sampled_tokens"] > 0
    assert not tested or read(f"{out}/eval.json")["trials"] == tested
