"""Looks on the disk for the folder and the repository of a spawn, since admission does no I/O."""

import os
import re
from pathlib import Path

from subagents.config.files import user_path
from subagents.config.settings import Agent, Config
from subagents.domain.options import SpawnOptions
from subagents.domain.runs import Location, WorktreeSpec
from subagents.domain.text import one_line, storable
from subagents.errors import Forbidden, InvalidRequest, Refused
from subagents.policy import folders, runtimes, tenants
from subagents.workplaces.git import Git, GitError

_MAX_PATH = 4096
_UNCOMMITTED = (
    "the checkout has uncommitted changes, and the worktree starts from HEAD without them"
)


def locate(
    config: Config,
    state_dir: str | None,
    requester_agent: str,
    tenant: str | None,
    options: SpawnOptions,
) -> Location | Refused:
    """A refusal is returned for admission to raise, as a repeated idempotency key comes first."""
    try:
        agent = config.agent(runtimes.choose(config, requester_agent, options)[1])
        agent = tenants.confined(config, agent, tenant)
        workspace, written = agent.workspace or config.current_dir, options.cwd or "."
        if len(written) > _MAX_PATH or not written.isprintable():
            raise InvalidRequest(f'cwd "{one_line(written, 80)}" is not a path')
        folder = os.path.realpath(workspace / user_path(written))
        if storable(folder) != folder:
            raise InvalidRequest(f"the path of cwd {storable(folder)} is not UTF-8")
        folders.check_allowed("cwd", folder, agent, workspace, state_dir)
        tenants.check_not_anothers(config, "cwd", folder, workspace)
        # A cluster's workspaces may be on its nodes alone.
        is_there = config.document.cluster.ray or os.path.isdir(folder)  # noqa: PTH112
        if not is_there and folder != workspace:
            raise InvalidRequest(f"cwd {folder} is not a folder")
        cwd = None if folder == workspace else folder
        if not options.worktree:
            if options.worktree_base_ref:
                raise InvalidRequest("worktreeBaseRef needs worktree to be true")
            return Location(cwd)
        folders.check_worktree_is_possible(config, agent)
        try:
            worktree = _worktree(agent, workspace, folder, options.worktree_base_ref, tenant)
            is_behind = not options.worktree_base_ref and _has_changes(folder, worktree, state_dir)
        except (GitError, OSError) as error:
            raise InvalidRequest(
                f"worktree needs a Git repository, and {folder} can't be used as one ({error}). "
                "Name one with cwd, or leave worktree out"
            ) from None
        return Location(cwd, worktree, (_UNCOMMITTED,) * is_behind)
    except Refused as refusal:
        return refusal


def _worktree(
    agent: Agent, workspace: str, folder: str, base_ref: str | None, tenant: str | None
) -> WorktreeSpec:
    git = Git(folder)
    found = git("rev-parse", "--show-toplevel", "--git-dir", "--git-common-dir").split("\n")
    if len(found) != 3 or any(storable(path) != path for path in found):
        raise GitError("its path has a line break, or is not UTF-8")
    checkout, own_dir, git_dir = (os.path.realpath(Path(folder, path)) for path in found)
    folders.check_allowed("the repository's root", checkout, agent, workspace)
    if not folders.is_within(folder, checkout):
        raise GitError(f"its files are in {checkout}")
    if tenant and not all(folders.is_within(path, workspace) for path in (own_dir, git_dir)):
        # A child can write a `.git` that points to another tenant's repository.
        raise Forbidden("worktree needs a repository that is wholly in the tenant's workspace")
    if agent.sandbox.mode != "off" and not _belongs_to(checkout, own_dir, git_dir):
        # A sandboxed command can write a `.git` that points to any repository on the machine.
        try:
            folders.check_allowed("the Git directory", git_dir, agent, workspace)
        except Forbidden as refusal:
            raise Forbidden(f"{refusal}, and a sandbox would see it") from None

    name = (base_ref or "HEAD").strip()
    is_name = re.fullmatch(r"[^-\0][^\0]{0,255}", name) and name.isprintable()
    if not (base := is_name and git.find(f"{name}^{{commit}}")):
        if base_ref:
            raise InvalidRequest(
                f'worktreeBaseRef "{one_line(name, 80)}" is no commit in {checkout}'
            )
        raise InvalidRequest(f"worktree needs a commit to start from, and {checkout} has none")
    subfolder = str(Path(folder).relative_to(checkout))
    if subfolder != "." and not git.find(f"{base}:{subfolder}/"):
        raise InvalidRequest(
            f"cwd {folder} is not a folder in {name}, so no worktree would have it"
        )
    # Git can't have both a branch and a folder of branches by one name.
    prefix = "subagents-" if git.find("refs/heads/subagents") else "subagents/"
    return WorktreeSpec(checkout, git_dir, base, subfolder, prefix)


def _belongs_to(checkout: str, own_dir: str, git_dir: str) -> bool:
    """Whether the checkout is a worktree that its repository knows of."""
    record = Path(own_dir)
    if record.parent != Path(git_dir, "worktrees"):
        return False
    back = record / os.fsdecode((record / "gitdir").read_bytes()).rstrip("\n")
    return Path(os.path.realpath(back)) == Path(checkout, ".git")


def _has_changes(folder: str, worktree: WorktreeSpec, state_dir: str | None) -> bool:
    git = Git.of(Git(folder)("rev-parse", "--absolute-git-dir"), worktree.checkout)
    paths = [f":(literal){worktree.subfolder}"]
    if state_dir and Path(worktree.checkout) in Path(state_dir).parents:
        paths.append(f":(exclude,literal){state_dir}")
    return bool(git("status", "--porcelain", "--ignore-submodules=all", "--", *paths))
