"""The files that tell Git which programs to run. Git obeys them as the user, in no sandbox."""

# Unlike pathlib's, the tests in os.path don't raise for a path that can't be reached.
# ruff: noqa: PTH112, PTH113, PTH114

import os
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from subagents.config.files import user_path
from subagents.domain.git_config import Setting, config_text, parse_setting
from subagents.tools.files.credential_files import start_of

CONFIGS = ("config", "config.worktree")
_INCLUDE = re.compile(r"include\.path|includeif\..*\.path")
_FOLDER_OF_HOOKS = ("core.hookspath", "init.templatedir")
_COMMAND = re.compile(
    r"core\.(fsmonitor|sshcommand|editor|pager|askpass)|diff\.external|credential\.(.*\.)?helper"
    r"|(filter|diff|merge|hook)\..*\.(clean|smudge|process|textconv|command|driver)"
)
_URLS_USER = re.compile(r"(?<=://)[^/\s]*@")
_KEPT_VARIABLES = ("PATH", "HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_")
_SECONDS_TO_READ = 10


def has_git_layout(has: Callable[[str], bool]) -> bool:
    """Whether Git would take a folder with these names in it for its own, whatever it is called."""
    return has("HEAD") and (has("commondir") or (has("objects") and has("refs")))


def is_git_directory(folder: Path) -> bool:
    return has_git_layout(lambda name: os.path.lexists(folder / name))


def is_or_makes_git_directory(folder: Path, name: str) -> bool:
    """Whether `name` in `folder` is a Git directory or a part of one, or would be once made."""
    return name.casefold() == ".git" or has_git_layout(
        lambda part: part.casefold() == name.casefold() or os.path.lexists(folder / part)
    )


def git_directories(folder: Path) -> list[Path]:
    """The real Git directories of a checkout, a linked worktree or a bare repository."""
    own = [folder] if is_git_directory(folder) else []
    if os.path.isdir(folder / ".git"):
        own.append(_real(folder / ".git"))
    else:
        own += _pointed_at(folder / ".git", "gitdir:")
    return [*own, *(common for each in own for common in _pointed_at(each / "commondir"))]


def controls(folders: Iterable[Path]) -> set[Path]:
    """What makes Git run a program in any of these folders, whether or not it exists yet.

    A path that is a link comes with its target.
    """
    users_own = _users_configs()
    found = set(_named_by(users_own, None))
    for folder in folders:
        if not (directories := git_directories(folder)):
            continue
        if os.path.islink(folder / ".git") or os.path.isfile(folder / ".git"):
            found.add(folder / ".git")
        found.update(each / name for each in directories for name in ("hooks", "commondir"))
        configs = [each / name for each in directories for name in CONFIGS]
        found.update(_named_by([*users_own, *configs], folder))
    found.update([hook for path in found for hook in _links_in(path)])
    targets = {_real(path) for path in found if not (path.name == ".git" and os.path.isdir(path))}
    return targets | {_real(path.parent) / path.name for path in found if os.path.islink(path)}


def settings_of(config: Path) -> tuple[Setting, ...]:
    """The keys and values in one file, without those that it includes."""
    try:
        status = config.stat()
    except OSError:
        return ()
    return _read_settings(config, (status.st_ino, status.st_size, status.st_ctime_ns))


def without_credentials(config: Path) -> bytes:
    """A config with no user or password in any URL, and no header for its requests."""
    kept = (
        (_URLS_USER.sub("", key), _URLS_USER.sub("", value))
        for key, value in settings_of(config)
        if not key.endswith(".extraheader")
    )
    return os.fsencode(config_text(kept))


def git_output(*arguments: str, folder: Path = Path("/")) -> list[str]:
    """The NUL-ended items that a reading command prints. It starts nothing that a config names."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT_VARIABLES)}
    try:
        printed = subprocess.run(
            ["git", "-C", folder, "--literal-pathspecs", "-c", "core.fsmonitor=false", *arguments],
            cwd="/",
            env={**kept, "GIT_ALLOW_PROTOCOL": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS_TO_READ,
            check=False,
        ).stdout
    except FileNotFoundError:  # there is no Git to obey any setting
        return []
    return os.fsdecode(printed).split("\0")[:-1]


@lru_cache(maxsize=1024)
def _read_settings(config: Path, _version: object) -> tuple[Setting, ...]:
    if not config.is_file():
        return ()
    listed = git_output("config", "--file", str(config), "--no-includes", "--null", "--list")
    return tuple(map(parse_setting, listed))


def _users_configs() -> list[Path]:
    home = user_path("~")
    paths = [f"{home}/.gitconfig", f"{home}/.config/git/config", "/etc/gitconfig"]
    if settings := os.environ.get("XDG_CONFIG_HOME"):
        paths.append(f"{settings}/git/config")
    paths += [os.environ.get(name, "") for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")]
    return [Path(path) for path in paths if path.startswith("/")]


def _named_by(configs: Iterable[Path], checkout: Path | None) -> Iterator[Path]:
    """These files, all that they include under any condition, and the hooks and scripts named."""
    pending, seen = list(configs), set()
    while pending:
        yield (config := pending.pop())
        if (real := _real(config)) in seen:
            continue
        seen.add(real)
        for key, value in settings_of(config):
            if value and _INCLUDE.fullmatch(key):
                pending.append(config.parent / user_path(value))
            elif value and key in _FOLDER_OF_HOOKS:
                for hooks in _paths(checkout, value):
                    # Husky's stubs in `.husky/_` run the scripts in the folder above them.
                    yield hooks.parent if hooks.name == "_" else hooks
            elif _COMMAND.fullmatch(key):
                words = re.findall(r"""[^\s"'!;]+""", value)
                yield from filter(os.path.isfile, _paths(checkout, *words))


def _paths(checkout: Path | None, *written: str) -> list[Path]:
    paths = (Path(checkout or "", user_path(each)) for each in written)
    return [path for path in paths if path.is_absolute()]


def _links_in(folder: Path) -> list[Path]:
    try:
        return [] if folder.name == ".git" else [p for p in folder.iterdir() if p.is_symlink()]
    except OSError:
        return []


def _pointed_at(pointer: Path, prefix: str = "") -> list[Path]:
    target = os.fsdecode(start_of(pointer)).partition("\0")[0].removeprefix(prefix).strip()
    return [_real(pointer.parent / target)] if target else []


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
