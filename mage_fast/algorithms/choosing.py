"""From `--algo` to the algorithm."""

from collections.abc import Sequence

from mage_fast.algorithms.imitation import Imitation, Supervised
from mage_fast.algorithms.protocol import Algorithm
from mage_fast.algorithms.reinforcement import Reinforcement
from mage_fast.algorithms.stepagent import ImplicitReward, InverseReward
from mage_fast.experts.demonstrations import env_expert, file_expert
from mage_fast.experts.messages import Conversation
from mage_fast.runs.agent import Agent


def choose_algorithm(agent: Agent, conversations: Sequence[Conversation]) -> Algorithm:
    """`conversations` are those of `--expert FILE`, if one was given."""
    config, policy = agent.config, agent.model.policy
    if not config.imitates:
        return Reinforcement(agent)
    if conversations:
        expert = file_expert(conversations, agent.chat, config)
    else:
        expert = env_expert(agent.env, agent.chat, config, agent.failures)
    if config.algo == "sft":
        return Imitation(agent, expert, Supervised(policy, config), samples=0)
    student = ImplicitReward if config.algo == "stepagent-implicit" else InverseReward
    return Imitation(agent, expert, student(policy, config), config.group_size)
