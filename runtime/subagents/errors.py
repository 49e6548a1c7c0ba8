"""The exceptions that a host sees."""

import traceback


class SubagentsError(Exception):
    """Base of every error that this package raises on purpose. Its text is fit to show a user."""


class ConfigError(SubagentsError):
    """The config, or an argument of `open_supervisor` or `connect`, can't be used.

    The text gives the file and the line or key path, or else the argument.
    """


class StoreError(SubagentsError):
    """The store, in a state directory or a database, can't be opened, read or written."""


class StateDirInUse(StoreError):
    """Another supervisor has the store open: its state directory, or its database's namespace."""


class Refused(SubagentsError):
    """A request was turned down, and left nothing behind."""


class Forbidden(Refused):
    """Policy or a cap refused a well-formed request."""


class InvalidRequest(Refused, ValueError):
    """A request was malformed, or named something that doesn't exist."""


class NotFound(InvalidRequest):
    """An id names no run or group that the caller may see."""


class SupervisorClosed(SubagentsError):
    """The supervisor stopped first, or no owner answered. Stored runs resume at the next open."""


class ToolError(SubagentsError):
    """Raise this in a tool to give the model exactly this text as an error result."""


def missing_extra(feature: str, extra: str) -> str:
    """One line that tells the user how to install an optional part."""
    return f"{feature} needs the {extra} extra: pip install '.[{extra}]' in the checkout"


def raised_at(error: BaseException) -> str:
    """An exception's type and place, for a log, which its text may be too private for."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    return type(error).__name__ + "".join(f" at {each.filename}:{each.lineno}" for each in frames)


def describe_http(error: BaseException) -> str:
    """httpx2 gives some errors no text, such as a failed TLS handshake. Their cause has it."""
    cause = error
    while not str(cause) and (earlier := cause.__cause__ or cause.__context__):
        cause = earlier
    return describe(cause if isinstance(cause, OSError) else error)


def describe(error: BaseException) -> str:
    """An exception as one short piece of text, looking inside groups."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    try:
        text = str(error)
    except Exception:
        text = ""
    if isinstance(error, SubagentsError) and text:
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
