"""What the settings only point to. It must be the same on every rank, and when a run resumes."""

import hashlib
import json
from pathlib import Path
from typing import Any

from mage_fast import ranks
from mage_fast.errors import UsageError
from mage_fast.runs.agent import Agent
from mage_fast.runs.checkpoints import file_digest
from mage_fast.settings.config import ENV_EXPERT


def run_inputs(agent: Agent) -> dict[str, Any]:
    expert, policy = agent.config.expert, agent.model.policy
    inputs: dict[str, Any] = {} if expert == ENV_EXPERT else {"expert's file": file_digest(Path(expert))}
    words = json.dumps(agent.model.tokenizer.get_vocab(), sort_keys=True).encode()
    population = {name: float(weight) for name, weight in agent.env.population.items()}
    inputs |= {"population": population, "vocabulary": hashlib.sha256(words).hexdigest()}
    inputs["environment's caveat"] = agent.env.caveat  # generated data and real data must not mix
    if policy.frozen:  # a checkpoint then holds only the adapters
        digest = hashlib.sha256()
        for name in sorted(policy.frozen):
            digest.update(policy.get_parameter(name).cpu().contiguous().numpy().data)
        inputs["base model"] = digest.hexdigest()

    own = inputs | {name: value for name, value in vars(agent.config).items() if name != "device"}
    first, *others = ranks.gather(own)
    for name in (name for other in others for name in first if other.get(name) != first[name]):
        raise UsageError(f"the ranks differ in their {name}: start all with the same command and files")
    return inputs
