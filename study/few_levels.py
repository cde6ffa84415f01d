"""Sokoban with so few training levels that imitation fits them all, as in StepAgent's paper."""

from mage_fast import Split, Step
from mage_fast.envs.sokoban import Sokoban

_LEVELS = 256


class FewLevels(Sokoban):
    def reset(self, seed: int, split: Split) -> Step:
        return super().reset(seed % _LEVELS if split == "train" else seed, split)
