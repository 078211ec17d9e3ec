"""The errors that name a user's mistake. The command line prints them with no traceback."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator


class RelposError(ValueError):
    """A wrong shape, option, key, value or file. The message names the cause."""


class DivergedError(RelposError):
    """Training produced a number that is not finite."""


class SeesTargetsError(RelposError):
    """A model's loss on a token depends on that token or a later one, as an input."""


class DamagedError(RelposError):
    """A stored file is not as it was written."""


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Names the extra to install if an import inside it fails."""
    try:
        yield
    except ImportError as error:
        raise RelposError(f"{purpose} needs relpos_jax's extra {extra!r} ({error}).") from None


def printable(name: str) -> str:
    """Escapes what a page or a figure cannot hold: control characters, and bytes that are not UTF-8."""
    unfit = "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"
    return re.sub(unfit, lambda found: ascii(found[0])[1:-1].replace("udc", "x"), name)


def unknown(what: str, name: object, choices: Iterable[object], prefix: str = "") -> RelposError:
    """Makes the error for a `name` that is not among `choices`, with the nearest one if it looks misspelt."""
    known = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {prefix + nearest[0]!r}?" if nearest else ""
    shown = prefix + name if isinstance(name, str) else name
    return RelposError(f"Unknown {what} {shown!r}.{hint} Choices: {', '.join(known) or 'there are none'}.")
