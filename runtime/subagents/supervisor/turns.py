"""Taking turns at several levels: among requesters, say, and then among each one's groups."""

from collections import OrderedDict

Path = tuple[str, ...]


class Turns:
    """A set of paths of one length, in which paths that begin alike share one turn."""

    __slots__ = ("_branches",)

    def __init__(self) -> None:
        self._branches: OrderedDict[str, Turns] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._branches)

    def __contains__(self, path: Path) -> bool:
        return not path or (path[0] in self._branches and path[1:] in self._branches[path[0]])

    def add(self, path: Path) -> None:
        """Put it last, unless it is already there."""
        level = self
        for name in path:
            if (branch := level._branches.get(name)) is None:
                branch = level._branches[name] = Turns()
            level = branch

    def discard(self, path: Path) -> None:
        if path and (branch := self._branches.get(path[0])) is not None:
            branch.discard(path[1:])
            if not branch:
                del self._branches[path[0]]

    def first(self) -> Path:
        """The path whose turn it is."""
        if not self._branches:
            return ()
        name, branch = next(iter(self._branches.items()))
        return (name, *branch.first())

    def end_turn(self, path: Path) -> None:
        """Put it last, at every level."""
        level = self
        for name in path:
            level._branches.move_to_end(name)
            level = level._branches[name]
