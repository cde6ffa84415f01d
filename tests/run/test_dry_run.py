import os
from pathlib import Path

import pytest

from mage_fast.base.errors import UsageError
from running import ending, run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_it_makes_nothing_and_prints_a_config_of_the_same_run(capsys):
    flags = "--algo lamer --env-option redeal=true --lr 1e-6"
    run(f"{flags} --dry-run", "planned")
    assert os.listdir() == []
    Path("plan.yaml").write_text(capsys.readouterr().out)
    assert ending(run("--config plan.yaml", "planned", sizes="")) == ending(run(flags))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--groups 1000000000", "--groups must be at most 65,536"),
        ("--groups 65536 --group-size 8", "at most 262,144"),
        ("--episodes 1001", "at most 1,000"),
        ("--eval-trials 99999999", "at most 1,048,576"),
        ("--max-context-tokens 9999999", "at most 1,048,576"),
        ("--lora-rank 5000", "at most 1,024"),
    ],
)
def test_sizes_beyond_the_limits_are_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        run(flags)
    assert os.listdir() == []
