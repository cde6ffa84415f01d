"""A memory plan in words, and what to change when none fits."""

from collections.abc import Iterator
from dataclasses import replace

from mage_fast.memory.footprint import FP32, Job
from mage_fast.memory.machine import GIB, Machine
from mage_fast.memory.planner import MemoryPlan, Wishes, least_budget, most, plan_memory, total

_SHORTEST_CONTEXT, _USUAL_RANK = 256, 16
_BF16 = "--precision bf16"
_MARGIN = 2**26  # bytes: the next command may find a little less


def summary(plan: MemoryPlan) -> list[str]:
    job, cache = plan.job, f"a cache of {plan.pages - 1:,} tokens"
    peak = f"at most {plan.peak / GIB:.1f} of {plan.machine.budget / GIB:.1f} GiB"
    if not job.trains:
        return [f"{peak}, with {cache}"]
    lines = [f"{peak}, with {cache} and micro-batches of {plan.micro_batch_tokens:,}"]
    if layers := plan.recomputed(plan.longest_pass):
        unaided = plan.fitting_tokens[0]
        usual = plan.recomputed(plan.micro_batch_tokens)
        lines.append(
            f"a pass over {unaided:,} tokens recomputes layers: {usual} of {job.model.depth} in a "
            f"full micro-batch, and {layers} at {plan.longest_pass:,} tokens"
            if unaided
            else f"each pass recomputes up to {layers} of {job.model.depth} layers"
        )
    if plan.offload != "never":
        place = "the host's memory" if plan.pins else "a file beside the run"
        when = "between its steps" if plan.offload == "always" else "during the rollout"
        lines.append(f"the optimiser's {job.optimiser / GIB:.1f} GiB wait in {place} {when}")
    if job.on_gpu:
        host = total(job.host(plan.offload if plan.pins else "never"))
        lines.append(f"the host holds up to {host / GIB:.1f} GiB of tensors")
    return lines


def table(plan: MemoryPlan) -> list[str]:
    """Of the phase that needs most, and then the other phases' totals."""
    (name, parts), *others = sorted(plan.phases().items(), key=lambda phase: -total(phase[1]))
    parts = parts | {"libraries and gaps": plan.peak - total(parts), "total": plan.peak}
    return [
        *(f"  {purpose:<26}{size / GIB:8.2f}" for purpose, size in parts.items() if size),
        f"That is in the fullest phase, {name}. The others:",
        *(f"  {each}: {plan.machine.holding(total(its)) / GIB:.2f} GiB" for each, its in others),
    ]


def refusal(job: Job, wishes: Wishes, machine: Machine) -> str:
    tighter = replace(machine, budget=machine.budget - _MARGIN)
    needed = least_budget(job, wishes, replace(machine, fixed=machine.fixed + _MARGIN))
    smallest, *others = dict.fromkeys(_changes_that_fit(job, wishes, tighter)) or ["choose a smaller --model"]
    others.append(f"give it --max-memory-gb {needed:g} where that much is free")
    return (
        f"this run needs {needed:g} GiB, and has {machine.budget / GIB:.3g}. "
        f"The smallest change that fits: {smallest}. Or {', or '.join(others)}"
    )


def _changes_that_fit(job: Job, wishes: Wishes, machine: Machine) -> Iterator[str]:
    """Each is enough alone. Those that change the least in the results come first."""
    free = Wishes(wishes.micro_batch_tokens)
    loosened = {
        "--kv-cache-gb": replace(wishes, cache_bytes=0),
        "--micro-batch-tokens": replace(wishes, fixes_micro_batch=False),
        "--no-gradient-checkpointing": replace(wishes, recomputes=wishes.recomputes or None),
    }
    given = [name for name, looser in loosened.items() if looser != wishes]
    if enough := [name for name in given if plan_memory(job, loosened[name], machine)]:
        yield f"leave out {enough[0]}"
        return
    leave_out = [f"leave out {' and '.join(given)}"] if given else []
    if plan_memory(job, free, machine):
        yield leave_out[0]
        return

    def longest_context(changed: Job) -> int:
        def fits(count: int) -> bool:
            return bool(plan_memory(replace(changed, context=count * _SHORTEST_CONTEXT), free, machine))

        return _SHORTEST_CONTEXT * most(fits, changed.context // _SHORTEST_CONTEXT)

    def saying(*flags: str) -> str:
        return " and ".join([*leave_out, f"set {' '.join(flags)}"])

    changes: dict[str, dict] = {}
    if job.itemsize == FP32:
        changes[_BF16] = {"itemsize": 2}
    if job.trains and not job.lora_rank:
        changes |= {"--kl-coef 0": {"has_kl": False}} if job.has_kl else {}
        changes[f"--lora-rank {_USUAL_RANK}"] = {"lora_rank": _USUAL_RANK}
    single = [flag for flag, new in changes.items() if plan_memory(replace(job, **new), free, machine)]
    if tokens := longest_context(job):
        is_slight = 4 * tokens >= job.context  # and so less than a change of the method
        single.insert(single.count(_BF16) if is_slight else len(single), f"--max-context-tokens {tokens}")
    yield from map(saying, single)

    changes.pop("--kl-coef 0", None)  # LoRA needs no reference model
    for flags in [[flag] for flag in changes] + [list(changes)] if changes and not single else ():
        changed = replace(job, **{name: value for flag in flags for name, value in changes[flag].items()})
        if plan_memory(changed, free, machine):
            yield saying(*flags)
        elif tokens := longest_context(changed):
            yield saying(*flags, f"--max-context-tokens {tokens}")
