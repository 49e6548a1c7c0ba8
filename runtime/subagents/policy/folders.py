"""Which folders a spawn may choose to work in. All paths here are real ones."""

from pathlib import PurePath

from subagents.config.settings import Agent, Config
from subagents.domain.runs import RunSpec
from subagents.errors import Forbidden, InvalidRequest
from subagents.policy.tenants import check_not_anothers


def check_allowed(
    what: str, folder: str, agent: Agent, workspace: str, state_dir: str | None = None
) -> None:
    """Raises `Forbidden` unless the agent's children may have `folder` as their workspace."""
    allowed = (workspace, *agent.allow_workspaces)
    holding = [root for root in allowed if is_within(folder, root)]
    if not holding:
        raise Forbidden(
            f"{what} {folder} is outside the agent's workspace and its allowWorkspaces "
            f"(allowed: {', '.join(allowed)})"
        )
    # A child can write to its workspace, so only the config may put one inside a guarded folder.
    for guarded in filter(None, (*agent.read_paths, state_dir)):
        if is_within(folder, guarded) and not any(is_within(root, guarded) for root in holding):
            kind = "the state directory" if guarded == state_dir else "one of the agent's readPaths"
            raise Forbidden(f"{what} {folder} is in {guarded}, which is {kind}")


def is_within(path: str, folder: str) -> bool:
    return PurePath(path).is_relative_to(folder)


def check_worktree_is_possible(config: Config, agent: Agent) -> None:
    if config.document.cluster.ray:
        raise InvalidRequest(
            "worktree can't be used with cluster.ray: a worktree is on one machine's disk, and a "
            "run may resume on another. Give each sub-agent a checkout of its own with cwd"
        )
    if agent.is_sandboxed and agent.sandbox.workspace_access == "none":
        raise Forbidden('worktree can\'t be used where sandbox.workspaceAccess is "none"')


def check_again(config: Config, agent: Agent, spec: RunSpec) -> None:
    """Check a run's folders against the config that is now in force."""
    workspace = agent.workspace or spec.workspace
    if spec.cwd:
        check_allowed("cwd", spec.cwd, agent, workspace)
        check_not_anothers(config, "cwd", spec.cwd, workspace)
    if spec.worktree:
        check_worktree_is_possible(config, agent)
        check_allowed("the repository's root", spec.worktree.checkout, agent, workspace)
