"""Whether a spawn that repeats an idempotency key asks for the same work as the first.

The work is the task, its inputs, where and by whom it is done, and the form and check of its
result. The label, the model and the limits are not: a retry may well change them.
"""

import hashlib
from collections.abc import Iterable

import msgspec

from subagents.domain import attachments
from subagents.domain.options import HostSpawnOptions, SpawnOptions
from subagents.domain.runs import Admitted, File, RunSpec
from subagents.domain.text import one_line, storable

# A task's options, and its attachments as decoded.
Work = tuple[SpawnOptions, tuple[File, ...]]


def fingerprint(tasks: Iterable[Work], after: tuple[str, ...]) -> str:
    """A digest of the work. It is stored, so every later release must give the same one."""
    digest = hashlib.sha256(_encoded(after))
    for options, files in tasks:
        contents = sorted((file.name, hashlib.sha256(file.data).hexdigest()) for file in files)
        names = (options.agent_id, options.runtime, options.cwd, options.worktree_base_ref)
        digest.update(_encoded((options.task, *names)))
        facts = (contents, options.worktree, options.output_schema)
        digest.update(msgspec.json.encode(facts, order="sorted"))
        if isinstance(options, HostSpawnOptions) and options.row:
            digest.update(_encoded((options.row,)))
        if verify := options.verify:
            named = (verify, None) if isinstance(verify, str) else (verify.name, verify.command)
            digest.update(_encoded(named))
    return digest.hexdigest()[:32]


def is_same_task(work: Work, spec: RunSpec, stored: Admitted | None) -> bool:
    """For a run stored with no fingerprint. If its transcript is gone, compare its summary."""
    task, files = storable(work[0].task), work[1]
    if one_line(task, 200) != spec.summary:
        return False
    if stored is None:
        return True
    if not {*files} <= {*stored.files}:  # which may also hold the results that it came after
        return False
    quoting = tuple(f"{task}\n\n{attachments.heading(file.name)}\n" for file in stored.files)
    return stored.opening.text == task or stored.opening.text.startswith(quoting)


def _encoded(texts: tuple[str | None, ...]) -> bytes:
    return msgspec.json.encode([text and storable(text) for text in texts])
