"""Drops an optional part of a request once a server or an account has refused it."""

import re

import attrs
from msgspec.structs import replace

from subagents.config.clouds import CHAT
from subagents.domain.failures import Failure
from subagents.models.protocol import ModelError
from subagents.models.quirks import Target

# OpenAI gives summaries only to organisations that it has verified.
_BLAMES_SUMMARY = re.compile(r"reasoning[ ._]summar|['\"`]summary['\"`]", re.IGNORECASE)
_LACKS_RESPONSES = re.compile(
    r"\(HTTP 40[45]\)|operation is unsupported|not support.{0,20}responses", re.IGNORECASE
)


def without_refused_option(target: Target, error: ModelError) -> Target | None:
    """The same model, asked for less, if the error blames something that we can do without."""
    if error.kind is not Failure.REJECTED or error.usage:
        return None
    if target.quirks.supports_reasoning_summary and _BLAMES_SUMMARY.search(str(error)):
        return attrs.evolve(target, quirks=replace(target.quirks, supports_reasoning_summary=False))
    if target.quirks.supports_cache_breakpoints and "prompt_cache_breakpoint" in str(error):
        return attrs.evolve(target, quirks=replace(target.quirks, supports_cache_breakpoints=False))
    if target.info.api_is_guess and _LACKS_RESPONSES.search(str(error)):
        return attrs.evolve(target, info=attrs.evolve(target.info, api=CHAT, api_is_guess=False))
    return None
