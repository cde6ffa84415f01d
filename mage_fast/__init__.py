"""Meta-RL for LLM agents on a token tree. The names below and the commands are the public interface."""

from mage_fast.envs.protocol import Env, Split, Step

__version__ = "0.1.0"
__all__ = ["Env", "Split", "Step"]
