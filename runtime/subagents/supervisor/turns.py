"""Taking turns at several levels: among tenants, then each one's requesters, and so on."""

from collections import OrderedDict

Name = str | int
Path = tuple[Name, ...]


class Turns:
    """A set of paths of one length, in which paths that begin alike share one turn.

    Where the names are numbers, they take no turns: the highest comes first.
    """

    __slots__ = ("_branches", "_paused", "_served")

    def __init__(self) -> None:
        self._branches: OrderedDict[Name, Turns] = OrderedDict()
        self._paused: dict[Name, Turns] = {}
        self._served: Name | None = None

    def __bool__(self) -> bool:
        return bool(self._branches)

    def __contains__(self, path: Path) -> bool:
        if not path:
            return True
        branch = self._holder_of(path[0]).get(path[0])
        return branch is not None and path[1:] in branch

    def pause(self, name: str) -> None:
        """Pass over the paths that begin so, however many they are, until `resume`."""
        if name not in self._paused:
            self._paused[name] = self._branches.pop(name, Turns())

    def resume(self, name: str) -> None:
        if branch := self._paused.pop(name, None):
            self._join(name, branch)

    def add(self, path: Path) -> None:
        """Add a path last, but ahead of the one served latest. An existing path keeps its place."""
        level = self
        for name in path:
            if (branch := level._holder_of(name).get(name)) is None:
                level._join(name, branch := Turns())
            level = branch

    def discard(self, path: Path) -> None:
        if path and (branch := self._holder_of(path[0]).get(path[0])) is not None:
            branch.discard(path[1:])
            if not branch:
                self._branches.pop(path[0], None)

    def first(self, among: Path = ()) -> Path:
        """The path whose turn it is, of those that begin with `among`."""
        if among:
            return (among[0], *self._branches[among[0]].first(among[1:]))
        if not self._branches:
            return ()
        if isinstance(name := next(iter(self._branches)), int):
            name = max(self._branches)
        return (name, *self._branches[name].first())

    def end_turn(self, path: Path) -> None:
        """Put it last, at every level."""
        level = self
        for name in path:
            level._branches.move_to_end(name)
            level._served = name
            level = level._branches[name]

    def _join(self, name: Name, branch: "Turns") -> None:
        self._branches[name] = branch
        if self._served is not None and self._served in self._branches:
            self._branches.move_to_end(self._served)

    def _holder_of(self, name: Name) -> dict[Name, "Turns"]:
        return self._paused if name in self._paused else self._branches
