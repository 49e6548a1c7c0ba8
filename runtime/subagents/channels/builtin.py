"""The channels that a config can set up. Imported only if it names one."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from subagents.channels.discord import Discord
from subagents.channels.service import ChannelError, Service
from subagents.channels.slack import Slack
from subagents.channels.webhook import Webhook
from subagents.config.settings import Config
from subagents.domain.text import one_line

_KINDS: dict[str, Callable[[Config, Any], Service]] = {
    kind.name: kind for kind in (Slack, Discord, Webhook)
}

log = logging.getLogger("subagents.channels")


def set_up(config: Config, names: Iterable[str]) -> tuple[dict[str, Service], dict[str, str]]:
    """The channels that can be used, and why each of the others can't."""
    services: dict[str, Service] = {}
    problems: dict[str, str] = {}
    for name in names:
        try:
            services[name] = _KINDS[name](config, getattr(config.document.channels, name))
        except ChannelError as error:
            problems[name] = one_line(config.redact(str(error)), 300)
            log.warning("%s; its announces go to the host", problems[name])
    return services, problems
