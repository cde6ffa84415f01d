"""The questions of each split, and the search over all their paragraphs."""

from functools import lru_cache
from pathlib import Path

from mage_fast.base.errors import UsageError
from mage_fast.base.seeds import derive_seed
from mage_fast.envs.bm25 import Index
from mage_fast.envs.protocol import Split
from mage_fast.envs.qa.questions import Paragraph, Question, read_questions
from mage_fast.envs.splits import TASKS_PER_TEST_TASK, split_of


class Library:
    def __init__(self, data: Path, test_data: Path | None) -> None:
        questions = read_questions(data)
        held_out = read_questions(test_data) if test_data else list(filter(_is_held_out, questions))
        asked = {question.text for question in held_out}
        self.questions: dict[Split, list[Question]] = {
            "train": [question for question in questions if question.text not in asked],
            "test": held_out,
        }
        if test_data and not self.questions["train"]:
            raise UsageError(f"every question of {data} is also in {test_data}, so none is left to train on")
        for split in (split for split, some in self.questions.items() if not some):
            raise UsageError(
                f"{data} has too few questions: one in {TASKS_PER_TEST_TASK} is held out, and none of its "
                f"{len(questions)} is in the {split} split. Add more, or give --env-option test_data=FILE"
            )
        self.pool = sorted({each for question in questions + held_out for each in question.paragraphs})
        self._index = Index(self.pool, lambda paragraph: f"{paragraph.title} {paragraph.text}")
        self._by_title: dict[str, list[Paragraph]] = {}
        for paragraph in self.pool:
            self._by_title.setdefault(paragraph.title.casefold(), []).append(paragraph)

    def search(self, query: str, count: int) -> list[Paragraph]:
        """As in an encyclopedia, a page whose title is the query comes before those that only mention it."""
        titled, found = self._by_title.get(query.strip().casefold(), []), self._index.search(query)
        return list(dict.fromkeys([*(each for each in found if each in titled), *titled, *found]))[:count]


def open_library(data: str, test_data: str | None) -> Library:
    """Every trial constructs an environment, so a process reads the files once, or again if they change."""
    paths = [Path(name).expanduser().absolute() for name in (data, test_data) if name]
    versions = tuple((s.st_mtime_ns, s.st_size) for s in (path.stat() for path in paths if path.exists()))
    return _cached(paths[0], paths[1] if test_data else None, versions)


@lru_cache(maxsize=8)
def _cached(data: Path, test_data: Path | None, _versions: object) -> Library:
    return Library(data, test_data)


def _is_held_out(question: Question) -> bool:
    """By its text alone, so neither the file's order nor its other questions matter."""
    return split_of(derive_seed(0, "question", question.text)) == "test"
