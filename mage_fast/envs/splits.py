"""The rule that keeps training and test tasks apart, in games with too many tasks to list."""

import hashlib

from mage_fast.envs.protocol import Split

TASKS_PER_TEST_TASK = 5


def split_of(content: int) -> Split:
    """The split of the task whose content is encoded as this number.

    Each block of five numbers has exactly one test task, so even a tiny game whose tasks are numbered
    from 0 has both splits. A hash picks which, so that there is no pattern to learn.
    """
    block, place = divmod(content, TASKS_PER_TEST_TASK)
    digest = hashlib.blake2b(str(block).encode(), digest_size=8).digest()
    return "test" if int.from_bytes(digest) % TASKS_PER_TEST_TASK == place else "train"
