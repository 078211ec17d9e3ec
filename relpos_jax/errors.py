"""The errors that name a user's mistake. The command line prints them with no traceback."""

import difflib
from collections.abc import Iterable


class RelposError(ValueError):
    """A wrong shape, option, key, value or file. The message names the cause."""


class DivergedError(RelposError):
    """Training produced a number that is not finite."""


def unknown(what: str, name: object, choices: Iterable[object], prefix: str = "") -> RelposError:
    """The error for a `name` that is not among `choices`, with the nearest one if it looks misspelt."""
    known = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {prefix + nearest[0]!r}?" if nearest else ""
    shown = prefix + name if isinstance(name, str) else name
    return RelposError(f"Unknown {what} {shown!r}.{hint} Choices: {', '.join(known) or 'there are none'}.")
