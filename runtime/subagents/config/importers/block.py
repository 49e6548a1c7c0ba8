"""Reading keys out of the raw config, each with its path for an error."""

from typing import Any

import attrs
import msgspec

from subagents.config.keys import KeyReport, is_respelt, nearest_key
from subagents.config.schema import AgentTools


@attrs.frozen
class Block:
    """An object in the raw config, and its key path."""

    raw: dict[str, Any]
    path: str
    report: KeyReport

    def where(self, keys: str) -> str:
        return f"{self.path}.{keys}".lstrip(".")

    def take(self, keys: str, kind: Any) -> Any:
        """Remove and return the value at a dotted path, or None. Raises `ConfigError`."""
        value = self._pop(self.raw, keys.split("."), self.path)
        try:
            return None if value is None else msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise self.report.error(self.where(keys), str(error)) from None

    def take_lists(self, keys: str) -> AgentTools:
        """Like `take`, for a block of tool lists, whose own keys are checked as ours are."""
        lists = self.take(keys, dict[str, Any]) or {}
        self.report.check(lists, AgentTools, self.where(keys))
        return msgspec.convert(lists, AgentTools, strict=False)

    def take_named_lists(self, keys: str) -> dict[str, AgentTools]:
        named = self.take(keys, dict[str, dict[str, Any]]) or {}
        self.report.check(named, dict[str, AgentTools], self.where(keys))
        return msgspec.convert(named, dict[str, AgentTools], strict=False)

    def fail_closed(self, keys: str, effect: str) -> None:
        self.report.warnings.append(f"{self.where(keys)} can't be applied here, so {effect}")

    def _pop(self, section: Any, keys: list[str], path: str) -> Any:
        if not isinstance(section, dict):
            return None
        key, *deeper = keys
        for written in section:
            if written != key and _is_misspelling(str(written), key):
                raise self.report.error(f"{path}.{written}", f'unknown key; did you mean "{key}"?')
        if not deeper:
            return section.pop(key, None)
        value = self._pop(section.get(key), deeper, f"{path}.{key}")
        if value is not None and not section[key]:
            del section[key]
        return value


def _is_misspelling(written: str, key: str) -> bool:
    """Most keys have real neighbours a letter away, so only a few are matched loosely."""
    is_loose = key in ("security", "allow", "modelPolicy")
    return bool(nearest_key(written, [key])) if is_loose else is_respelt(written, key)
