"""From the way that a person or a model names a run or a group, to the one that is meant."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import attrs

from subagents.domain.text import one_line
from subagents.errors import InvalidRequest

T = TypeVar("T")

SHOWN_MATCHES = 10
_ID_LENGTH = 36


@attrs.frozen(kw_only=True)
class Finder(Generic[T]):
    """The ways to look for a target among some runs or groups."""

    with_id_prefix: Callable[[str], list[T]]
    with_label: Callable[[str], list[T]]
    newest: Callable[[], list[T]]
    of_session: Callable[[str], list[T]] = lambda key: []
    numbered: Callable[[int], list[T]] | None = None

    def matches(self, target: str) -> list[T]:
        """All that `target` may mean. A session key or a whole id wins over a label.

        A label such as "last" or "2" matches together with the run in that place, so that the
        caller is told that it is ambiguous.
        """
        if not target:
            return []
        if ":" in target and (found := self.of_session(target)):
            return found
        if is_whole_id(target) and (found := self.with_id_prefix(target.lower())):
            return found
        labelled, digits = self.with_label(target), target.removeprefix("#")
        if target.lower() == "last":
            return labelled + self.newest()
        if self.numbered and digits.isdecimal() and len(digits) <= 3:
            return labelled + self.numbered(int(digits))
        return labelled or self.with_id_prefix(target.lower())


def is_whole_id(target: str) -> bool:
    return len(target) == _ID_LENGTH


def names_of(titles: Mapping[str, str]) -> str:
    """The first few runs, for a message. `titles` has each one's label or task, by its id."""
    shown = list(titles.items())[:SHOWN_MATCHES]
    return ", ".join(f'{run_id} "{one_line(title, 40)}"' for run_id, title in shown)


def check_unambiguous(target: str, titles: Mapping[str, str]) -> None:
    if len(titles) > 1:
        shown = one_line(target, 120)
        raise InvalidRequest(f'"{shown}" is ambiguous; use a run id: {names_of(titles)}')
