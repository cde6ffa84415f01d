"""`--eval-every`: evaluates while the run goes on, and keeps the best model so far."""

from functools import partial

from mage_fast.base import ranks
from mage_fast.evaluation.held_out import validate
from mage_fast.run.assembly import Assembly
from mage_fast.run.display import Display
from mage_fast.run.saving import Saver
from mage_fast.run.sinks import Sinks
from mage_fast.store.folder import RunFolder
from mage_fast.store.reading import last_validation


def validate_if_due(
    assembly: Assembly, folder: RunFolder, saver: Saver, sinks: Sinks, display: Display
) -> None:
    """After the iteration's checkpoint, so a run that stops here does it again when it resumes."""
    settings, iteration = assembly.settings.evaluation, saver.done
    if not settings.eval_every or iteration % settings.eval_every:
        return
    if ranks.from_leader(partial(folder.has_validated, iteration)):
        return
    with saver.during_rollout():
        is_mixture = bool(assembly.rollout.schedule.env.parts)
        last = ranks.from_leader(partial(last_validation, folder.path)) if is_mixture else None
        line = {"iteration": iteration, **validate(assembly.rollout, settings, display.phase, last)}
        assembly.sampler.release_memory()
        assembly.sampler.weights_changed()  # the next rollout would round otherwise with these pages
        best = ranks.from_leader(folder.best_score)
        is_best = (best is None or line["score"] >= best) and saver.save_best(line)
        ranks.from_leader(partial(folder.record_validation, line))
    sinks.log_validation(line)
    display.validation(line, is_best)
