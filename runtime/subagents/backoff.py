"""How long to wait before trying again."""

import attrs


@attrs.frozen
class Backoff:
    """A wait in seconds that starts at `first` and doubles with each failure, up to `longest`."""

    first: float
    longest: float

    def after(self, failures: int) -> float:
        """The wait after this many failures in a row, counted from 1."""
        return min(self.first * 2.0 ** min(failures - 1, 60), self.longest)
