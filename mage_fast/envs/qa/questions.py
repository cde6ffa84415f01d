"""Reads HotpotQA, 2WikiMultiHopQA and MuSiQue. Every fault names the file and the record."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints, ValidationError

from mage_fast.base.errors import UsageError
from mage_fast.base.nesting import parse_json

ALIASES_FILE = "id_aliases.json"  # 2WikiMultiHopQA's, which lies beside its questions


class Paragraph(NamedTuple):
    title: str
    text: str


class Question(NamedTuple):
    text: str
    answers: tuple[str, ...]  # the answer, and then its aliases
    paragraphs: tuple[Paragraph, ...]
    support: tuple[tuple[Paragraph, str], ...]  # each with the sub-question that it answers, if that is known
    is_musique: bool


def _from_columns(*names: str) -> BeforeValidator:
    """The Hub's copy of HotpotQA has a list for each field, where its own files have a pair for each item."""

    def pairs(value: Any) -> Any:
        is_columns = isinstance(value, dict) and all(isinstance(value.get(name), list) for name in names)
        return list(zip(*map(value.get, names), strict=True)) if is_columns else value

    return BeforeValidator(pairs)


_Words = Annotated[str, StringConstraints(min_length=1)]


class _Fields(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


class _Hotpot(_Fields):
    """2WikiMultiHopQA has the same fields."""

    question: _Words
    answer: _Words
    answer_id: str | None = None
    context: Annotated[list[tuple[str, list[str]]], _from_columns("title", "sentences")]
    supporting_facts: Annotated[list[tuple[str, int]], _from_columns("title", "sent_id")]


class _Aliases(_Fields):
    Q_id: str
    aliases: list[str]
    demonyms: list[str]


class _MusiqueParagraph(_Fields):
    idx: int
    title: str
    paragraph_text: str


class _Hop(_Fields):
    question: str
    answer: str
    paragraph_support_idx: int


class _Musique(_Fields):
    question: _Words
    answer: _Words
    answer_aliases: list[str] = []
    paragraphs: list[_MusiqueParagraph]
    question_decomposition: list[_Hop]


Fields = TypeVar("Fields", bound=_Fields)


def read_questions(path: Path) -> list[Question]:
    """Less MuSiQue's unanswerable ones, which its own answer scores leave out too."""
    questions, aliases = [], None
    for place, record in _records(path):
        if "paragraphs" not in record:
            fields = _checked(_Hotpot, record, place)
            if fields.answer_id and aliases is None:
                aliases = _read_aliases(path.with_name(ALIASES_FILE))
            questions.append(_from_hotpot(fields, aliases or {}, place))
        elif record.get("answerable") is not False:
            questions.append(_from_musique(_checked(_Musique, record, place), place))
    if not questions:
        raise UsageError(f"{path} has no question to answer")
    return questions


def _from_hotpot(fields: _Hotpot, aliases: dict[str, list[str]], place: str) -> Question:
    paragraphs = tuple(Paragraph(title, _tidy(" ".join(sentences))) for title, sentences in fields.context)
    by_title = {paragraph.title: paragraph for paragraph in paragraphs}
    # The sentences' numbers go unchecked: in the published files some point past their paragraph's end.
    titles = dict.fromkeys(title for title, _ in fields.supporting_facts)
    for title in (title for title in titles if title not in by_title):
        raise UsageError(
            f"{place}: its supporting fact {title!r:.80} is not in its context. "
            "Of HotpotQA's dev files, use the distractor one"
        )
    answers = (fields.answer, *aliases.get(fields.answer_id or "", ()))
    return Question(fields.question, answers, paragraphs, tuple((by_title[t], "") for t in titles), False)


def _from_musique(fields: _Musique, place: str) -> Question:
    by_number = {each.idx: Paragraph(each.title, _tidy(each.paragraph_text)) for each in fields.paragraphs}
    hops, support = fields.question_decomposition, []
    earlier = {f"#{number}": hop.answer for number, hop in enumerate(hops, start=1)}
    for hop in hops:
        if hop.paragraph_support_idx not in by_number:
            raise UsageError(f"{place}: a hop rests on paragraph {hop.paragraph_support_idx}, which it lacks")
        asked = re.sub(r"#\d+", lambda mark: earlier.get(mark[0], mark[0]), hop.question.replace(">>", ""))
        support.append((by_number[hop.paragraph_support_idx], _tidy(asked)))
    answers = (fields.answer, *fields.answer_aliases)
    return Question(fields.question, answers, tuple(by_number.values()), tuple(support), True)


def _read_aliases(path: Path) -> dict[str, list[str]]:
    entries = (
        _checked(_Aliases, record, place) for place, record in (_records(path) if path.exists() else ())
    )
    return {entry.Q_id: entry.aliases + entry.demonyms for entry in entries}


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Of a JSON list, or of JSON Lines. Each comes with the words that find it."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}, byte {error.start + 1}: not JSON in {error.encoding}") from error
    if re.match(r"\s*\[", text):
        records = ((f"record {n}", each) for n, each in enumerate(_parsed(text, path, 1), start=1))
    else:
        lines = enumerate(re.split(r"\r\n?|\n", text), start=1)
        records = ((f"line {n}", _parsed(line, path, n)) for n, line in lines if line.strip())
    for where, record in records:
        if not isinstance(record, dict):
            raise UsageError(f"{path}, {where}: expected an object, got {record!r:.60}")
        name = record.get("_id", record.get("id"))
        yield f"{path}, {where}" + (f" (id {name!s:.60})" if name else ""), record


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        if begun := text.count('"question"', 0, error.pos) * text.lstrip().startswith("["):
            place += f", near record {begun}"
        raise UsageError(f"{path}, {place}: not JSON ({error.msg})") from error
    except ValueError as error:
        raise UsageError(f"{path}, line {first_line}: {error}") from error


def _checked(kind: type[Fields], record: dict[str, Any], place: str) -> Fields:
    try:
        return kind.model_validate(record)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        if field == "answer" and fault["type"] == "missing":
            raise UsageError(f"{place} has no answer: test files have none, so use a dev file") from None
        problem = f" has no {field}" if fault["type"] == "missing" else f": {field} is wrong ({fault['msg']})"
        raise UsageError(place + problem) from None


def _tidy(text: str) -> str:
    return " ".join(text.split())
