"""The user's own Git filters, such as LFS and git-crypt: which may run, and how they are run."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import attrs

from subagents.domain.git_config import escaped
from subagents.domain.runs import WorktreeSpec
from subagents.errors import Forbidden
from subagents.workplaces.git import Git, GitError

_STEPS = ("clean", "smudge", "process")
_ATTRIBUTE_RULE = re.compile(r'\s*(?:"((?:[^"\\]|\\.)+)"|([^\s#]\S*))\s(.*)')
_SHELL_WORD = re.compile(r"""[^\s'"`;|&<>()=]+""")


def trusted_filters(spec: WorktreeSpec, is_writable: Callable[[Path], bool]) -> tuple[str, ...]:
    """The filters that the base commit uses. Raises `Forbidden` if a child could change one."""
    user = Git.of(spec.checkout_git_dir, spec.checkout)
    if not (defined := _defined(user)):
        return ()
    named = re.findall(r"filter=(\S+)", _attribute_rules(user, spec))
    used = tuple(name for name in defined if name in named)
    for name in used:
        for path in (*_config_files(user), *_programs(user, name, spec.checkout)):
            if is_writable(Path(os.path.realpath(path))):
                raise Forbidden(
                    f'worktree would run the Git filter "{name}", which depends on {path}, and a '
                    "child could write that. List a program in readPaths, or a repository's root "
                    "in allowWorkspaces, or leave worktree out"
                )
    return used


def settings_for_child(user: Git, spec: WorktreeSpec) -> dict[str, str]:
    """Has the child's own Git run the filters against the user's repository, where keys are.

    LFS needs no key. It finds the user's files as Git finds the objects, and keeps new ones apart.
    """
    settings: dict[str, str] = {}
    for name in spec.filters or ():
        prefix = "" if name == "lfs" else f"export GIT_DIR={shlex.quote(spec.checkout_git_dir)}; "
        settings |= _commands(user, name, prefix)
        if textconv := user.config.get(f"diff.{name}.textconv"):
            settings[f"diff.{name}.textconv"] = prefix + textconv
    return settings


def rules_for_child(user: Git, spec: WorktreeSpec) -> str:
    """The base commit's rules about filters, as lines for `info/attributes`.

    There they outrank any `.gitattributes`, so that a child's own commit stores no secret in the
    clear after it has changed that file, or checked out a commit without it.
    """
    lines, names = [], {"filter"}
    for folder, line in _base_attribute_lines(user, spec) if spec.filters else ():
        if not (rule := _ATTRIBUTE_RULE.fullmatch(line)):
            continue
        quoted, plain, rest = rule.groups()
        attributes = [each for each in rest.split() if each.lstrip("-!").split("=")[0] in names]
        if attributes and plain and plain.startswith("[attr]"):
            names.add(plain.removeprefix("[attr]"))
        if attributes:
            pattern = quoted or escaped(plain)
            if folder:
                literal = escaped(re.sub(r"[*?[\\!]", r"\\\g<0>", folder))
                pattern = f"{literal}/{pattern.lstrip('/') if '/' in pattern else f'**/{pattern}'}"
            lines.append(f'"{pattern}" {" ".join(attributes)}\n')
    return "".join(lines) + _text_of(Path(spec.git_dir, "info/attributes"))


@attrs.frozen
class Filters:
    """Applies the filters as the base commit's attributes say, whatever a child's own say.

    `git` works on `git_dir`, a repository of ours, where the last rule of `info/attributes`
    outranks every `.gitattributes`. That rule names one filter at a time, or none.
    """

    _spec: WorktreeSpec
    _user: Git
    _git: Git
    _git_dir: Path

    def turn_off(self) -> None:
        self._force("-filter")

    def groups(self, paths: Iterable[str]) -> Iterator[tuple[str | None, Git, list[str]]]:
        """Each filter's name, a Git that applies it until the next is yielded, and its paths."""
        for name, group in self._by_filter(list(paths)).items():
            if name is None:
                yield None, self._git, group
                continue
            if name not in (self._spec.filters or ()):
                raise GitError(f'{group[0]} needs the filter "{name}", which may not run here')
            self._force(f"filter={name}")
            try:
                yield name, self._running(name), group
            finally:
                self.turn_off()

    def _by_filter(self, paths: list[str]) -> dict[str | None, list[str]]:
        known = {*_defined(self._user), *(self._spec.filters or ())}
        if not (paths and known):
            return {None: paths} if paths else {}
        for file in _unfetched_attribute_files(self._user, self._spec):
            if any(file.parent in Path(path).parents for path in paths):
                raise GitError(f"{file} may name a filter, and this partial clone lacks it")
        base = self._git.with_index(self._git_dir / "base-index")
        base("read-tree", self._spec.base)
        self._force("")
        try:
            rows = base.names("check-attr", "-z", "--cached", "--stdin", "filter", given=paths)
        finally:
            self.turn_off()
        groups: dict[str | None, list[str]] = {}
        for path, name in zip(rows[::3], rows[2::3], strict=True):
            groups.setdefault(name if name in known else None, []).append(path)
        return groups

    def _running(self, name: str) -> Git:
        """The filter starts in an empty folder, so it loads nothing from the worktree."""
        (empty := self._git_dir / "empty").mkdir(exist_ok=True)
        folder, git_dir = shlex.quote(str(empty)), shlex.quote(self._spec.checkout_git_dir)
        prefix = f"cd {folder} || exit; export GIT_DIR={git_dir} GIT_WORK_TREE={folder}; "
        commands = _commands(self._user, name, prefix)
        return self._git.setting(f"{key}={value}" for key, value in commands.items())

    def _force(self, attribute: str) -> None:
        users_rules = _text_of(Path(self._spec.git_dir, "info/attributes"))
        rules = f"{users_rules}\n* {attribute}\n"
        (self._git_dir / "info/attributes").write_bytes(os.fsencode(rules))


def _defined(user: Git) -> list[str]:
    return [name for name in user.sections("filter") if _steps(user, name)]


def _steps(user: Git, name: str) -> dict[str, str]:
    return {step: line for step in _STEPS if (line := user.config.get(f"filter.{name}.{step}"))}


def _commands(user: Git, name: str, prefix: str) -> dict[str, str]:
    """It is `required`, as Git would otherwise store a file unfiltered when the filter fails."""
    if not (steps := _steps(user, name)):
        raise GitError(f'the filter "{name}" is no longer in the config')
    commands = {f"filter.{name}.required": "true"}
    for step, command in ({"clean": "cat", "smudge": "cat"} | steps).items():
        start = prefix if step == "process" else prefix.replace("%", "%%")
        commands[f"filter.{name}.{step}"] = start + command
    return commands


def _attribute_rules(user: Git, spec: WorktreeSpec) -> str:
    home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    personal = Path(user.config.get("core.attributesfile") or f"{home}/git/attributes")
    files = (Path(spec.git_dir, "info/attributes"), Path(spec.checkout, personal.expanduser()))
    committed = (line for _, line in _base_attribute_lines(user, spec))
    return "\n".join([*committed, *map(_text_of, files)])


def _base_attribute_lines(user: Git, spec: WorktreeSpec) -> list[tuple[str, str]]:
    """Each line of the base commit's `.gitattributes` files, with its folder. Outer ones first."""
    plain = ("-z", "--no-color", "--no-line-number", "--no-column")
    paths = [":(glob)**/.gitattributes"]
    paths += [f":(exclude,literal){path}" for path in _unfetched_attribute_files(user, spec)]
    found = user("grep", *plain, "-e", ".", spec.base, "--", *paths, may_lack=True)
    rows = re.findall(r"^\w+:(?:([^\0]*)/)?\.gitattributes\0(.*)$", found, re.MULTILINE)
    return sorted(rows, key=lambda row: len(row[0]))


def _unfetched_attribute_files(user: Git, spec: WorktreeSpec) -> list[Path]:
    """A partial clone lacks those outside its sparse checkout."""
    if not any(key.endswith((".promisor", ".partialclone")) for key in user.config):
        return []
    listed = user("rev-list", "--objects", "--no-walk", "--missing=print", spec.base)
    missing = set(re.findall(r"^\?(\w+)", listed, re.MULTILINE))
    rows = (row.split("\t", 1) for row in user.names("ls-tree", "-r", "-z", spec.base))
    paths = (Path(path) for fields, path in rows if fields.split(" ")[2] in missing)
    return [path for path in paths if path.name == ".gitattributes"]


def _config_files(user: Git) -> list[Path]:
    """Every config file in force, as a filter may read any key. LFS runs what some keys name."""
    origins = dict.fromkeys(user.names("config", "-z", "--list", "--show-origin")[::2])
    return [Path(user.folder, o.removeprefix("file:")) for o in origins if o.startswith("file:")]


def _programs(user: Git, name: str, checkout: str) -> Iterator[Path]:
    """The files that a filter's commands seem to name."""
    for word in _SHELL_WORD.findall(" ".join(_steps(user, name).values())):
        word = os.path.expandvars(os.path.expanduser(word))  # noqa: PTH111
        found = [Path(checkout, word), Path(checkout, word.lstrip("/"))]
        if "/" not in word:
            found += map(Path, filter(None, map(shutil.which, (word, f"git-{word}"))))
        yield from filter(os.path.isfile, found)


def _text_of(file: Path) -> str:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.fsdecode(file.read_bytes())
    return ""
