"""What an MCP server returned, as a model can read it. No shape of result is refused."""

import json
from base64 import b64decode
from typing import Any

from subagents.config.schema import MIB
from subagents.domain.attachments import image_type, is_pdf
from subagents.domain.text import storable
from subagents.domain.transcript import Image
from subagents.runloop import in_thread
from subagents.tools.files import pdf
from subagents.tools.tool import ToolOutput

# An image is stored whole, and scaled down for each provider.
_MAX_IMAGE_BYTES = 16 * MIB
# A result that is too long to show is kept as a file, so most of this can still be read.
_MAX_PDF_CHARS = 4_000_000
_PROTOCOL_KEYS = ("content", "structuredContent", "isError", "resultType", "_meta")


async def output_of(result: dict[str, Any]) -> ToolOutput:
    """A result's text and images, and whether it reports an error."""
    content = result.get("content") or []
    parts = [await _part(block) for block in (content if isinstance(content, list) else [content])]
    texts = [part for part in parts if isinstance(part, str)]
    images = tuple(part for part in parts if isinstance(part, Image))
    data = result.get("structuredContent")
    if data is None and not parts:
        data = {key: value for key, value in result.items() if key not in _PROTOCOL_KEYS} or None
    if data is not None and not _repeats(data, texts):
        texts.append(as_text(data))
    text, is_error = "\n".join(texts), bool(result.get("isError"))
    if is_error and not text:
        text = "The MCP server reported an error."
    return ToolOutput(text, images, is_error)


def as_text(value: object) -> str:
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return storable(value)


async def _part(block: Any) -> str | Image:
    match block:
        case {"text": text}:
            return as_text(text)
        case {"resource": {"text": text} as resource}:
            return f"[Resource {resource.get('uri', '')}]\n{as_text(text)}"
        case {"resource": {"blob": str(encoded)} as resource}:
            return await _decoded(encoded, resource)
        case {"type": "image" | "audio", "data": str(encoded)}:
            return await _decoded(encoded, block)
        case {"type": "resource_link", "uri": uri}:
            description = block.get("description") or ""
            return f"[Resource {block.get('name', '')}: {uri}] {description}".strip()
    return as_text(block)


async def _decoded(encoded: str, block: dict[str, Any]) -> str | Image:
    what = " ".join(str(block[key]) for key in ("type", "mimeType", "uri") if block.get(key))
    try:
        # Some servers send a data URL, or leave the padding off.
        data = b64decode(encoded.rpartition(",")[2] + "==")
    except ValueError:
        return f"[Left out, as it is not valid base64: {what}]"
    if kind := image_type(data):
        if len(data) <= _MAX_IMAGE_BYTES:
            return Image(kind, data)
        return f"[Left out, as it is over {_MAX_IMAGE_BYTES // MIB} MiB: {what}]"
    if is_pdf(data, str(block.get("mimeType") or block.get("uri"))):
        try:
            return f"[{what}]\n{await in_thread(pdf.text_of_bytes, data, _MAX_PDF_CHARS)}"
        except OSError as error:
            return f"[Left out, as {error}: {what}]"
    text = data.decode(errors="replace")
    if "\0" in text or "\ufffd" in text:
        return f"[Left out, as it is {len(data):,} bytes of binary data: {what}]"
    return f"[{what}]\n{text}"


def _repeats(data: object, texts: list[str]) -> bool:
    """Whether the text says all that the structured content does, as the protocol recommends."""
    values = [_parsed(text) for text in texts]
    # The SDKs wrap a value that is no object, and give each item of a list a block of its own.
    inner = next(iter(data.values())) if isinstance(data, dict) and len(data) == 1 else data
    is_wrapped = isinstance(data, dict) and data.keys() <= {"result", "content"}
    return data in values or (
        is_wrapped and bool(texts) and inner in (*texts, *values, texts, values)
    )


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
