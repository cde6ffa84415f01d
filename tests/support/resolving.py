"""Settings, or one folder's part of them, as a run would resolve them."""

from mage_fast.algorithms.registry import method_named
from mage_fast.records import Row, StopReason
from mage_fast.run.plan import plan_training
from mage_fast.settings.config import Config
from mage_fast.settings.conflicts import check_model_use
from mage_fast.settings.defaults import Draft, follow_method, follow_model
from mage_fast.settings.files import ConfigFile
from mage_fast.settings.resolved import Settings, part_of


def part(kind, **given):
    """With the defaults of its method. Those of an environment or a model must be given."""
    draft = Draft(Config(**given))
    follow_method(draft, method_named(draft.config.algo))
    return part_of(kind, vars(draft.config))


def resolved_draft(model, preset=None, file=None, /, **flags):
    """For a model of which only the `ModelFacts` exist."""
    plan = plan_training(preset or {}, file or ConfigFile(), flags)
    follow_model(plan.draft, plan.method, plan.env, model)
    check_model_use(part_of(Settings, vars(plan.draft.config)), model, plan.method.imitates)
    return plan.draft


def row_with(reply_ids=(0,), **fields):
    """A valid turn, but for the fields given."""
    place = {"kind": "play", "episode": 0, "anchor": "", "prompt_ids": (0,)}
    reply = {"logprobs": (0.0,) * len(reply_ids), "allowed_ids": None, "reply": "", "action": None}
    return Row(
        **place | reply | {"stop_reason": StopReason.STOP, "valid": True} | fields, reply_ids=reply_ids
    )
