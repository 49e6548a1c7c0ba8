"""Files and variables that make Git in a sandbox commit what the user's own Git would.

A sandbox has no home folder, so it lacks the user's identity, ignore rules and filters. It also
has masks in place of credential files, which Git would take for changes.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from subagents.config.files import user_path
from subagents.domain.git_config import FALLBACK_IDENTITY, Setting, config_text, parse_setting
from subagents.policy.tenants import TENANTS_FOLDER
from subagents.tools.files.git_controls import git_directories, git_output, settings_of
from subagents.tools.files.workspace import Workspace, open_file, open_folder
from subagents.tools.shell.sandbox.bubblewrap import GIT_CONFIG

_IGNORE_FILE = Path("/etc/gitignore")
_ATTRIBUTES_FILE = Path("/etc/gitattributes")
_LFS = re.compile(r"filter\.lfs\..*")
# Other settings stay out, as any command or URL may hold a password.
_PASSED_ON = re.compile(
    r"(user|author|committer)\.(name|email)|core\.(autocrlf|eol|safecrlf)|init\.defaultbranch"
    f"|{_LFS.pattern}"
)
_FILTER_STEP = re.compile(r"filter\.(.+)\.(clean|smudge|process)")
_MISSING_FILTER = "echo 'This filter is not available in the sandbox.' >&2; false"
_NOTICE = " Hidden, as this file holds credentials."
# A stand-in is read-only. It is staged as what the index has for its path. If its folder was
# moved, the index has nothing, and the number in its text says which blob it stands for.
_AS_IN_INDEX = (
    "if test -w %f; then cat; else git cat-file blob :0:%f 2>/dev/null || "
    'git cat-file blob "$(git config "hidden.blob$(tr -dc 0-9)")"; fi'
)
_DEFAULTS = (
    *FALLBACK_IDENTITY.items(),
    ("core.excludesfile", str(_IGNORE_FILE)),
    ("core.attributesfile", str(_ATTRIBUTES_FILE)),
    ("filter.hidden.clean", _AS_IN_INDEX),
    ("filter.hidden.smudge", "cat"),
    ("filter.hidden.required", "true"),
)
# A sandbox has no key to sign with, and its end would cut short a repack in the background.
_OVERRIDES = {
    "commit.gpgsign": "false",
    "tag.gpgsign": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
}
COMMIT_VARIABLES = {
    "GIT_CONFIG_COUNT": str(len(_OVERRIDES)),
    **{f"GIT_CONFIG_KEY_{index}": key for index, key in enumerate(_OVERRIDES)},
    **{f"GIT_CONFIG_VALUE_{index}": value for index, value in enumerate(_OVERRIDES.values())},
}


def files_for_git(
    workspace: Workspace, repositories: Sequence[Path], masked: Sequence[Path], *, is_tenant: bool
) -> dict[Path, bytes]:
    """What the sandbox shows at each path. A tenant gets nothing of the host's user."""
    personal, local = _settings(workspace.root)
    configs = (each / "config" for folder in repositories for each in git_directories(folder))
    local += [setting for config in configs for setting in settings_of(config)]
    settings = [*_DEFAULTS, *_required(local, "cat"), *_required(personal, _MISSING_FILTER)]
    passed_on = _LFS if is_tenant else _PASSED_ON
    settings += [(key, value) for key, value in personal if passed_on.fullmatch(key)]
    ignored = b"" if is_tenant else _users_ignore_rules(workspace, dict(personal))
    names = sorted({TENANTS_FOLDER, *(path.name for path in masked)})
    ignored += "".join(f"\n{_pattern(name)}" for name in names).encode(errors="surrogateescape")
    files = {_IGNORE_FILE: ignored}
    for checkout in repositories:
        with suppress(OSError):  # the plain masks stay, which Git refuses to stage
            files |= _stand_ins(workspace, checkout, masked, settings)
    # A stand-in whose folder is moved no longer matches the rule for its path, so its name has one.
    moving = (f"{_pattern(path.name)} filter=hidden\n" for path in masked if path in files)
    return {
        **files,
        GIT_CONFIG: os.fsencode(config_text(settings)),
        _ATTRIBUTES_FILE: os.fsencode("".join(moving)),
    }


def assuming_unchanged(
    masked: Sequence[Path], worktree: Path, argv: Sequence[str]
) -> Sequence[str]:
    """Runs `argv` after telling Git that the tracked files under these masks are unchanged.

    Otherwise `git commit -a` would fail on a protected file, and delete those of a masked folder.
    """
    if not masked:
        return argv
    git = f"git --literal-pathspecs -C {shlex.quote(str(worktree))}"
    listing = f"{git} ls-files -z -- {shlex.join(map(str, masked))}"
    marking = f"{git} update-index -z --assume-unchanged --stdin"
    return ["/bin/sh", "-c", f'({listing} | {marking}) >/dev/null 2>&1; exec "$@"', "sh", *argv]


def _settings(folder: Path) -> tuple[list[Setting], list[Setting]]:
    """The user's and the machine's settings as they apply in a folder, and its repository's."""
    words = git_output("config", "--null", "--list", "--show-scope", folder=folder)
    personal: list[Setting] = []
    local: list[Setting] = []
    for scope, entry in zip(words[::2], words[1::2], strict=False):
        (personal if scope in ("system", "global") else local).append(parse_setting(entry))
    return personal, local


def _required(settings: Sequence[Setting], default_command: str) -> Iterator[Setting]:
    """Git stores a file unfiltered if its filter is missing or fails, unless that is required."""
    for name in sorted({step[1] for key, _ in settings if (step := _FILTER_STEP.fullmatch(key))}):
        yield f"filter.{name}.required", "true"
        yield f"filter.{name}.clean", default_command
        yield f"filter.{name}.smudge", default_command


def _users_ignore_rules(workspace: Workspace, personal: dict[str, str]) -> bytes:
    usual = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/ignore"
    path = workspace.root / user_path(personal.get("core.excludesfile") or usual)
    # A link in the workspace may be a child's, and lead to any file.
    if not path.is_relative_to(workspace.root):
        path = Path(os.path.realpath(path))
    with (
        suppress(OSError),
        open_folder(path.parent) as folder,
        open_file(folder, path.name) as file,
    ):
        return file.read()
    return b""


def _stand_ins(
    workspace: Workspace, checkout: Path, masked: Sequence[Path], settings: list[Setting]
) -> dict[Path, bytes]:
    """Text for each tracked file that is masked, and attributes that make Git see no change.

    It adds to `settings` the id of each file's real blob.
    """
    inside = [str(path.relative_to(checkout)) for path in masked if checkout in path.parents]
    if not inside or not os.path.lexists(checkout / ".git"):
        return {}
    directories = git_directories(checkout)
    top = workspace.worktree.root if workspace.worktree else workspace.root
    if not directories or not directories[-1].is_relative_to(top):
        return {}
    listed = git_output("ls-files", "-z", "--stage", "--sparse", "--", *inside, folder=checkout)
    blobs = {entry.partition("\t")[2]: entry.split()[1] for entry in listed}
    if not (tracked := sorted(set(inside).intersection(blobs))):
        return {}
    attributes = directories[-1] / "info/attributes"
    rules = _existing_rules(attributes, create=workspace.access == "rw")
    files = {}
    for name in tracked:
        # Git takes a file of another size for changed, without asking the filter.
        size = (checkout / name).lstat().st_size
        number = sum(key.startswith("hidden.") for key, _ in settings) + 1
        settings.append((f"hidden.blob{number}", blobs[name]))
        text = f"#{number}{_NOTICE}" if len(f"#{number}") < size else "#"
        files[checkout / name] = (text.ljust(size)[: max(size - 1, 0)] + "\n"[:size]).encode()
        rule = f"\n/{_pattern(name)} filter=hidden -text -ident !working-tree-encoding"
        rules += os.fsencode(rule)
    return {**files, attributes: rules}


def _existing_rules(attributes: Path, *, create: bool) -> bytes:
    """The file must exist to be mounted over."""
    with open_folder(attributes.parent, create=create) as folder:
        if create:
            with suppress(FileExistsError):
                os.close(os.open(attributes.name, os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder))
        with open_file(folder, attributes.name) as file:
            return file.read()


def _pattern(path: str) -> str:
    """A pattern for this very path, in a form that ignore files and attribute files both take."""
    return re.sub(r"\s", "?", re.sub(r"[*?[\\!#]", r"\\\g<0>", path), flags=re.ASCII)
