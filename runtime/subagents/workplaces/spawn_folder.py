"""Looks on the disk for the folder and the repository of a spawn, since admission does no I/O."""

import os
import re
from pathlib import Path

import attrs
from msgspec.structs import replace

from subagents.config.files import user_path
from subagents.config.settings import Agent, Config
from subagents.domain.options import SpawnOptions
from subagents.domain.runs import Location, RunSpec, WorktreeSpec
from subagents.domain.text import one_line, storable
from subagents.errors import Forbidden, InvalidRequest, Refused
from subagents.policy import folders, runtimes, tenants
from subagents.workplaces.filters import trusted_filters
from subagents.workplaces.git import Git, GitError
from subagents.workplaces.trees import SUBMODULE_MODE, try_filters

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
            finder = _Finder(config, agent, workspace, tenant)
            worktree = finder.worktree(folder, options.worktree_base_ref)
            is_behind = not options.worktree_base_ref and _has_changes(worktree, state_dir)
        except (GitError, OSError) as error:
            raise InvalidRequest(
                f"worktree needs a Git repository, and {folder} can't be used as one ({error}). "
                "Name one with cwd, or leave worktree out"
            ) from None
        return Location(cwd, worktree, (_UNCOMMITTED,) if is_behind else ())
    except Refused as refusal:
        return refusal


def filters_of_stored_run(config: Config, spec: RunSpec) -> tuple[str, ...]:
    """The trusted filters of a run that release 0.2.0 stored, or none if they can't be found.

    With none, a change to a file that needs one is refused, and its worktree is kept.
    """
    assert spec.worktree is not None
    try:
        agent = tenants.confined(config, config.agent(spec.agent_id), spec.tenant, spec.workspace)
        finder = _Finder(config, agent, agent.workspace or spec.workspace, spec.tenant)
        return finder.trusted_filters(spec.worktree, spec.worktree.checkout)
    except (Refused, GitError, OSError):
        return ()


@attrs.frozen
class _Finder:
    """Finds the repositories that an agent's child may have a worktree of."""

    config: Config
    agent: Agent
    workspace: str
    tenant: str | None

    def worktree(self, folder: str, base_ref: str | None) -> WorktreeSpec:
        git = Git(folder)
        checkout, own_dir, git_dir = self._repository(folder, None)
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
        spec = WorktreeSpec(checkout, git_dir, base, subfolder, prefix, own_dir)
        return self._with_contents(spec, checkout)

    def trusted_filters(self, spec: WorktreeSpec, project: str) -> tuple[str, ...]:
        """`project` is the checkout, or the outermost one that it is a submodule of."""
        roots = (self.workspace, *self.agent.allow_workspaces)
        agents = (self.agent, *self.config.agents.values())
        # No child may change a repository's config, but a sandboxed one can make a repository.
        may_be_childs = self.tenant or any(each.sandbox.mode != "off" for each in agents)
        is_named = project in roots and tenants.TENANTS_FOLDER not in Path(project).parts

        def is_writable(path: Path) -> bool:
            if any(map(path.is_relative_to, self.agent.read_paths)):
                return False
            if ".git" in path.parts and (is_named or not may_be_childs):
                return False
            return any(map(path.is_relative_to, roots))

        return trusted_filters(spec, is_writable)

    def _repository(self, folder: str, outer: WorktreeSpec | None) -> tuple[str, str, str]:
        """Its checkout, that checkout's Git directory, and the one that all its checkouts share."""
        agent, workspace, git = self.agent, self.workspace, Git(folder)
        found = git("rev-parse", "--show-toplevel", "--git-dir", "--git-common-dir").split("\n")
        if len(found) != 3 or any(storable(path) != path for path in found):
            raise GitError("its path has a line break, or is not UTF-8")
        checkout, own_dir, git_dir = (os.path.realpath(Path(folder, path)) for path in found)
        folders.check_allowed("the repository's root", checkout, agent, workspace)
        if not folders.is_within(folder, checkout) or (outer and folder != checkout):
            raise GitError(f"the files of {folder} are in {checkout}")
        if self.tenant and not all(folders.is_within(p, workspace) for p in (own_dir, git_dir)):
            # A child can write a `.git` that points to another tenant's repository.
            raise Forbidden("worktree needs a repository that is wholly in the tenant's workspace")
        is_in_outer = outer and folders.is_within(git_dir, outer.git_dir)
        if agent.sandbox.mode != "off" and not (
            is_in_outer or _belongs_to(checkout, own_dir, git_dir)
        ):
            # A sandboxed command can write a `.git` that points to any repository on the machine.
            try:
                folders.check_allowed("the Git directory", git_dir, agent, workspace)
            except Forbidden as refusal:
                raise Forbidden(f"{refusal}, and a sandbox would see it") from None
        return checkout, own_dir, git_dir

    def _with_contents(self, spec: WorktreeSpec, project: str) -> WorktreeSpec:
        """Add its filters, and the submodules that the user has checked out."""
        submodules = []
        for path, commit in _submodules_of(spec):
            folder = str(Path(spec.checkout, path))
            if os.path.realpath(folder) != folder or not Path(folder, ".git").exists():
                continue
            _, own_dir, git_dir = self._repository(folder, spec)
            if not Git(folder).find(f"{commit}^{{commit}}"):
                raise InvalidRequest(
                    f"worktree needs the commit {commit[:12]} of the submodule {folder}. "
                    "Run `git fetch` there"
                )
            submodule = WorktreeSpec(folder, git_dir, commit, own_git_dir=own_dir)
            submodules.append(self._with_contents(submodule, project))
        filters = self.trusted_filters(spec, project)
        spec = replace(spec, filters=filters, submodules=tuple(submodules))
        try:
            try_filters(spec)
        except GitError as error:
            raise InvalidRequest(
                f"worktree needs the Git filters of {spec.checkout} to work from an empty folder, "
                f"and one failed ({error}). Install its program, or leave worktree out"
            ) from None
        return spec


def _submodules_of(spec: WorktreeSpec) -> list[tuple[str, str]]:
    """Each one's path and commit."""
    rows = Git(spec.checkout).names("ls-tree", "-r", "-d", "-z", spec.base)
    links = (row.split("\t", 1) for row in rows if row.startswith(SUBMODULE_MODE))
    return [(path, fields.split(" ")[2]) for fields, path in links]


def _belongs_to(checkout: str, own_dir: str, git_dir: str) -> bool:
    """Whether the checkout is a worktree that its repository knows of."""
    record = Path(own_dir)
    if record.parent != Path(git_dir, "worktrees"):
        return False
    back = record / os.fsdecode((record / "gitdir").read_bytes()).rstrip("\n")
    return Path(os.path.realpath(back)) == Path(checkout, ".git")


def _has_changes(worktree: WorktreeSpec, state_dir: str | None) -> bool:
    git = Git.of(worktree.checkout_git_dir, worktree.checkout).without_filters()
    paths = [f":(literal){worktree.subfolder}"]
    if state_dir and Path(worktree.checkout) in Path(state_dir).parents:
        paths.append(f":(exclude,literal){state_dir}")
    return bool(
        git("status", "--porcelain", "--no-renames", "--ignore-submodules=all", "--", *paths)
    )
