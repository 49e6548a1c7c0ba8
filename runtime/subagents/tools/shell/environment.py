"""The environment variables that a child's commands get."""

import os
import re

from subagents.config.secrets import SHORTEST_REAL_SECRET
from subagents.config.settings import Config

# Nobody is at a terminal, so a program that opened an editor or a pager would wait for ever.
# Git's editor does nothing, so Git uses the message that it has. Every other editor fails.
UNATTENDED = {
    **dict.fromkeys(("GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "true"),
    **dict.fromkeys(("EDITOR", "VISUAL", "HGEDITOR", "SVN_EDITOR", "KUBE_EDITOR"), "false"),
    **dict.fromkeys(("GH_EDITOR", "JJ_EDITOR", "SUDO_EDITOR", "SYSTEMD_EDITOR"), "false"),
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER", "GH_PAGER", "PSQL_PAGER"), "cat"),
    **dict.fromkeys(("AWS_PAGER", "SYSTEMD_PAGER", "BAT_PAGER"), "cat"),
    # A command may run Vim itself, which would wait even with no input. Its -c and -es still work.
    "VIMINIT": "autocmd VimEnter * cquit",
    "GIT_TERMINAL_PROMPT": "0",
    "TERM": "dumb",
}

_PROVIDER_SUFFIXES = ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "BASE_URL", "WEBHOOK_SECRET")
_OUR_OWN = ("SUBAGENTS_TOKEN", "SUBAGENTS_DATABASE")
# Git sets these for its hooks. They would lead a child's `git` to the checkout that ran the host.
_GIT_PLACES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_CREDENTIAL_NAME = re.compile(
    r"PASS(WORD|WD|PHRASE)|WEBHOOK|(^|_)(SECRETS?|TOKEN|CREDENTIALS?|APIKEY)(_|$)"
    r"|_(PWD|PASS|AUTH|AUTHTOKEN|PAT|DSN|KEY|KEY_ID)$|^PG(PASSFILE|SERVICEFILE|SSLKEY)$",
    re.IGNORECASE,
)
_CREDENTIAL_VALUE = re.compile(
    r"://[^/\s:@]*:[^/\s]+@|\b(ssl)?password\s*=|-----BEGIN [A-Z ]*PRIVATE KEY"
    r"|hooks\.slack\.com/|discord(app)?\.com/api/webhooks/",
    re.IGNORECASE,
)
# Without its proxy a command has no network. Git fails if one of its numbered settings is missing.
_NEEDED = re.compile(r"(https?|all|ftp)_proxy|GIT_CONFIG_(KEY|VALUE)_\d+", re.IGNORECASE)
# A shorter key is a placeholder, such as "none", and would match unrelated values.
_SHORTEST_SECRET = 6


def host_environment(config: Config) -> dict[str, str]:
    """The host's variables, without its credentials, apart from those in `tools.exec.passEnv`."""
    providers = (name.upper().replace("-", "_") for name in config.providers)
    withheld = {f"{name}_{suffix}" for name in providers for suffix in _PROVIDER_SUFFIXES}
    withheld |= {*_OUR_OWN, *_GIT_PLACES}
    secrets = config.hidden.redactor(_SHORTEST_SECRET)
    # Another tenant's key may be a common word, so only a long one counts, and only as a whole.
    whole = {key for key in config.hidden.lent_keys if len(key) >= SHORTEST_REAL_SECRET}
    whole |= config.hidden.configured
    webhook = config.document.channels.webhook

    def is_credential(name: str, value: str) -> bool:
        if name in withheld or value.strip() in whole or secrets.spans(value):
            return True
        if webhook and webhook.url and webhook.url in value:
            return True
        looks_secret = _CREDENTIAL_NAME.search(name) or _CREDENTIAL_VALUE.search(value)
        return bool(looks_secret) and not _NEEDED.fullmatch(name)

    wanted = config.document.tools.exec.pass_env
    passed = {name: os.environ[name] for name in wanted if name in os.environ}
    kept = {name: value for name, value in os.environ.items() if not is_credential(name, value)}
    return kept | UNATTENDED | passed
