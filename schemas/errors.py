"""The errors that a user can cause or meet. Each message gives the cause, the place and the remedy."""

import importlib.util
import re


class TokenmillError(Exception):
    """Base of every error that the commands print without a traceback."""


class SettingsError(TokenmillError):
    """A flag, a config file or a combination of settings is wrong."""


class UnknownKeywordError(SettingsError, TypeError):
    """A function of the library got a keyword that is none of its command's flags."""


class InputError(TokenmillError):
    """A raw file, or another tool's token file, cannot be read as asked."""


class TokenizerError(TokenmillError):
    """A tokenizer cannot be loaded, or does not go with another."""


class DatasetError(TokenmillError):
    """A location holds no dataset, or one that this release cannot use."""


class MissingVersionError(DatasetError):
    """A dataset does not have the version that was named."""


class DamagedError(DatasetError):
    """A file that a manifest names is missing or fails its checks."""


class StorageError(TokenmillError):
    """A disk or an object store refused a read or a write."""


class NotFoundError(StorageError):
    """No file is at the location."""


class GaveUpError(StorageError):
    """A request was left unanswered because its caller is stopping."""


class ChangedError(StorageError):
    """A file was not replaced, since someone else has written it."""


class RunError(TokenmillError):
    """A training run cannot start or go on."""


class PeerLostError(RunError):
    """A rank ends because another has failed: the echo of a failure, not its cause."""


def rebuilt(class_name: str, message: str) -> TokenmillError:
    """Make again an error that another process sent as its class's name and its message."""
    error: TokenmillError = globals().get(class_name, TokenmillError)(message)
    return error


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Refuse, with the command that mends it, when an optional dependency is not installed."""
    for module in modules:
        try:
            found = importlib.util.find_spec(module) is not None
        except (ImportError, ValueError):
            found = False
        if not found:
            raise TokenmillError(
                f"{purpose} needs {module}, which is not installed. "
                f'Run: pip install "tokenmill[{extra}]" (in a checkout: pip install ".[{extra}]")'
            )


_QUOTE = re.compile(r""" \[it says (?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]""")


def quote(words: str) -> str:
    """Put a record's own words into a message. They may be what --where or --map is to remove, so none is stored."""
    return f" [it says {words!r}]"


def without_quotes(message: str) -> str:
    return _QUOTE.sub("", message)
