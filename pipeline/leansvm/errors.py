"""The exceptions that leansvm raises on purpose, and the formatting of their messages."""

import re
from collections.abc import Iterable


class LeanSVMError(Exception):
    """A failure whose message names the source, the value and the fix, but no credentials."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_credentials(message))


class InputError(LeanSVMError, ValueError):
    """The user's data, configuration or model cannot be used as it is."""


class ReadError(InputError):
    """A read failed, and might succeed if retried."""


class NotFoundError(InputError):
    """A file or directory does not exist."""


class AccessDeniedError(InputError):
    """A server denies this user access to a file."""


class WriteError(LeanSVMError):
    """This process cannot use the storage of an output. The message is only the reason."""


class ClusterError(LeanSVMError):
    """The cluster cannot run the job."""


class BusyError(LeanSVMError):
    """Another run holds the lock of the same output."""


def redact_credentials(text: str) -> str:
    """Return `text` without the user, password and query of any URL in it."""
    password = r"[^/\s:@\[]+:(?!\d+\b(?:[/:\s]|$))[^@\n]*"  # as typed, it may hold anything
    text = re.sub(rf"(?<=://)(?:[^/\s]*|{password})@", "", text)
    text = re.sub(r"((?:://|/vsi)[^\s?]*)\?\S*?(?=[:;,'\")]*(?:\s|$))", r"\1", text)
    text = re.sub(r"\?[\w%.~-]+=[^\s'\"]*", "", text)  # GDAL also quotes a URL's last part alone
    return text.encode(errors="replace").decode()


def format_list(items: Iterable[object], limit: int = 12) -> str:
    """Join the first `limit` of `items` with commas, and count the rest."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def format_count(count: int, plural_noun: str) -> str:
    """Return "2,000 labelled pixels" or "1 labelled pixel" for `count` and `plural_noun`."""
    if count == 1:
        plural_noun = re.sub(
            r"\b(pixel|row|sample|feature|shape|observation)s\b", r"\1", plural_noun, count=1
        )
    return f"{count:,} {plural_noun}"
