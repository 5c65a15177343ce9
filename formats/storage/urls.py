"""Locations: local paths and URLs, and keeping the credentials in a URL out of all that is written."""

import os
import re
from collections import Counter

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_SECRET_QUERY = re.compile(r"[?&][\w.-]*(sig|token|key|credential|secret|password|auth)[\w.-]*=", re.IGNORECASE)
_LABEL = re.compile(r"file-\d+-[0-9a-f]{16}/")  # See `storage.tell_apart`.

# For a URL without its credentials: the URL with its user and password, and its signed query.
Credentials = dict[str, tuple[str, str]]

# In memory alone. A job hands them to its workers on this machine, and no further.
_credentials: Credentials = {}


def scheme(url: str) -> str:
    """Give the lower-case scheme, or an empty string for a local path."""
    match = _SCHEME.match(url)
    return match[1].lower() if match else ""


def is_local(url: str) -> bool:
    return not scheme(url)


def is_http(url: str) -> bool:
    return scheme(url) in ("http", "https")


def normalize(location: str | os.PathLike[str]) -> str:
    """Give an absolute path, or a URL with no credentials and no trailing slash: safe to print and to store."""
    url = os.fspath(location)
    if scheme(url) in ("file", "local"):
        url = url.split("://", 1)[1]
    if is_local(url):
        return os.path.abspath(os.path.expanduser(url))
    public, credentials = _without_credentials(url)
    remember(credentials)
    return public


def is_same(one: str, other: str) -> bool:
    """Tell whether two locations are one, also through links."""
    return len({os.path.realpath(url) if is_local(url) else url for url in (one, other)}) == 1


def holds_credentials(location: str) -> bool:
    """Tell whether a location, as the user gave it, has a password or a signature."""
    if is_local(location):
        return False
    is_labelled = _path(location) in _credentials and _LABEL.search(location)
    return bool(is_labelled or _without_credentials(location)[1])


def with_credentials(url: str) -> str:
    """Give the URL to request: `url` with what `normalize` took from it, or from a folder above it."""
    public = path = _path(url)
    query = url.removeprefix(path)
    while public:
        if public in _credentials:
            private, signed_query = _credentials[public]
            below = path.removeprefix(public)
            return (private.rstrip("/") + below if below else private) + (query or signed_query)
        public = public.rpartition("/")[0]
    return url


def labelled(location: str, label: str) -> str:
    """Give a location a URL of its own, which has the label as its last folder and is requested as the location."""
    public, credentials = _without_credentials(location)
    private, signed_query = credentials.get(_path(public), (_path(public), ""))
    folder = parent(public) if _path(public).count("/") > 2 else _path(public)
    path = f"{folder}/{label}/{base_name(public)}"
    remember({path: (private, signed_query)})
    return path + public.removeprefix(_path(public))


def without_label(name: str) -> str:
    return _LABEL.sub("", name)


def public_url(location: str) -> str:
    """Give what `normalize` does for a URL, and remember nothing."""
    return _without_credentials(location)[0]


def is_signed(url: str) -> bool:
    """Tell whether a URL is requested with a query that it does not show."""
    return "?" not in url and "?" in with_credentials(url)


def known_credentials() -> Credentials:
    return dict(_credentials)


def remember(credentials: Credentials) -> None:
    _credentials.update(credentials)


def _without_credentials(url: str) -> tuple[str, Credentials]:
    query = url.removeprefix(_path(url))
    prefix, rest = _path(url).split("://", 1)
    private = f"{prefix}://{rest.rstrip('/')}"
    user_part = r"://[^/]*@" if is_http(url) else r"://[^/]*:[^/]*@"  # Elsewhere a bare name may be a container's.
    public = re.sub(user_part, "://", private, count=1)
    if _SECRET_QUERY.search(query):  # A signature covers a trailing slash too.
        return public, {public: (_path(url), query)}
    credentials = {} if public == private else {public: (private, "")}
    return public + query, credentials


def redact(text: str) -> str:
    """Take the credentials of any URL out of another library's message."""
    text = re.sub(r"://[^/\s]*@", "://", text)
    return re.sub(r"(://[^\s?]*)\?\S*?(?=['\"]?(\s|$))", r"\1", text)


def join(root: str, name: str) -> str:
    path = _path(root)
    return f"{path.rstrip('/')}/{name}{root.removeprefix(path)}"


def parent(url: str) -> str:
    return _path(url).rpartition("/")[0] or "/"


def short_names(locations: list[str]) -> list[str]:
    """Name each location by its last part, or in full where another has the same."""
    counts = Counter(map(base_name, set(locations)))
    return [base_name(url) if counts[base_name(url)] == 1 else url for url in locations]


def base_name(url: str) -> str:
    return _path(url).rpartition("/")[2]


def _path(url: str) -> str:
    return url.partition("?")[0] if is_http(url) else url
