"""Times, counts and costs, written for a person to read."""

from datetime import UTC, datetime

from subagents.domain.options import END_OF_CALENDAR


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, whole = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{whole:02}s" if minutes else f"{whole}s"
    return f"{minutes // 60}h{minutes % 60:02}m"


def moment(time: float) -> str:
    """Seconds since the epoch as a date and a time. One past the calendar's end is its last day."""
    return f"{datetime.fromtimestamp(min(time, END_OF_CALENDAR), UTC):%Y-%m-%d %H:%M:%S} UTC"


def count(tokens: int) -> str:
    if tokens < 1000:
        return str(tokens)
    return f"{tokens / 1e3:.1f}k" if tokens < 999_950 else f"{tokens / 1e6:.1f}M"


def dollars(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    if 0 < usd < 0.01:
        return f"${usd:.4f}" if usd >= 0.0001 else "<$0.0001"
    return f"${usd:.2f}"
