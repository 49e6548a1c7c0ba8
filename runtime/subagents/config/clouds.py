"""Clouds that resell several makers' models, each at a path and in a protocol of its own."""

import re
from collections.abc import Mapping
from typing import Final
from urllib.parse import urlsplit

import attrs

CHAT: Final = "openai-completions"
RESPONSES: Final = "openai-responses"
MESSAGES: Final = "anthropic-messages"
# Here Anthropic's protocol names the model in the path, and its version in the body.
VERTEX_CLAUDE_PATH = "/publishers/anthropic/models"

# These go into a host's name and a path. A project may be scoped by a domain: `example.com:app`.
_VALID = {"region": re.compile(r"[a-z0-9-]+"), "project": re.compile(r"[a-z0-9][a-z0-9.:-]*")}
# Bedrock has two hosts. Inference profiles, as in `us.anthropic...`, and ids with a version are
# served only by `bedrock-runtime`.
_BEDROCK_RUNTIME_IDS = r"^(global|apac|us-gov|[a-z]{2})\.\w+\.|:"


@attrs.frozen
class Service:
    """One API of a cloud, for the ids that match `models`. `publisher` prefixes a bare id."""

    models: str
    api: str
    path: str
    publisher: str = ""


@attrs.frozen
class Cloud:
    """The first service that matches a model is used. Its path follows the account's root.

    `variables` fill the blanks of `root`, and `root_path` recognises a root that was configured.
    `other_root` is a pattern for ids, a pattern for the root, and the root that serves those ids.
    """

    services: tuple[Service, ...]
    root: str = ""
    variables: Mapping[str, tuple[str, ...]] = attrs.Factory(dict)
    root_by_region: Mapping[str, str] = attrs.Factory(dict)
    root_path: str = ""
    other_root: tuple[str, str, str] | None = None

    def address(self, configured: str | None, environ: Mapping[str, str]) -> str | None:
        """The account's root URL. A configured address with no path gets the root's path."""
        values = {
            blank: next(filter(None, map(environ.get, names)), "").strip()
            for blank, names in self.variables.items()
        }
        if not values or not all(_VALID[blank].fullmatch(v) for blank, v in values.items()):
            return configured
        root = self.root_by_region.get(values["region"], self.root).format(**values)
        if not configured:
            return root
        start = re.fullmatch(r"(https?://[^/?]+)(/v1)?/*", configured)
        path = urlsplit(root).path
        return start[1] + path if start and path else configured

    def locate(self, url: str, model_id: str) -> tuple[Service, str] | None:
        """A model's service and its address. None if `url` is neither a root nor that service."""
        service = next(s for s in self.services if re.search(s.models, model_id.lower()))
        place, mark, query = url.strip().partition("?")
        place = place.rstrip("/")
        if re.fullmatch(f"https?://[^/]+{self.root_path}", place):
            if self.other_root and re.search(self.other_root[0], model_id):
                place = re.sub(self.other_root[1], self.other_root[2], place)
            return service, place + service.path + mark + query
        return (service, url) if place.endswith(service.path) else None


AZURE = Cloud(
    (
        Service("claude", MESSAGES, "/anthropic"),
        Service("deepseek|llama|mistral|grok|kimi|phi-|gpt-oss", CHAT, "/openai/v1"),
        Service("", RESPONSES, "/openai/v1"),
    )
)
BEDROCK = Cloud(
    (
        Service("claude", MESSAGES, "/anthropic"),
        Service("gpt-(?!oss)", RESPONSES, "/openai/v1"),
        Service(f"grok|gemma-[4-9]|{_BEDROCK_RUNTIME_IDS}", CHAT, "/openai/v1"),
        Service("", CHAT, "/v1"),
    ),
    "https://bedrock-mantle.{region}.api.aws",
    {"region": ("AWS_REGION", "AWS_DEFAULT_REGION")},
    other_root=(
        _BEDROCK_RUNTIME_IDS,
        r"//bedrock-mantle\.([\w-]+)\.api\.aws$",
        r"//bedrock-runtime.\1.amazonaws.com",
    ),
)
_PROJECT = "/v1/projects/{project}/locations/{region}"
VERTEX = Cloud(
    (
        Service("claude", MESSAGES, VERTEX_CLAUDE_PATH),
        Service("^gpt-(?!oss)", RESPONSES, "/publishers/openai/v1"),
        Service("", CHAT, "/endpoints/openapi", "google/"),
    ),
    "https://{region}-aiplatform.googleapis.com" + _PROJECT,
    {
        "project": ("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"),
        "region": ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"),
    },
    {
        "global": "https://aiplatform.googleapis.com" + _PROJECT,
        "us": "https://aiplatform.us.rep.googleapis.com" + _PROJECT,
        "eu": "https://aiplatform.eu.rep.googleapis.com" + _PROJECT,
    },
    ".*/projects/[^/]+/locations/[^/]+",
)
