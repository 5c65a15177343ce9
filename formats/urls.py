"""Locations: local paths and URLs, and keeping the credentials in a URL out of all that is written."""

import json
import os
import re

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_SECRET_QUERY = re.compile(r"[?&][\w.-]*(sig|token|key|credential|secret|password|auth)[\w.-]*=", re.IGNORECASE)
# The environment carries the hidden parts to this machine's worker processes and ranks, and no further.
_VAULT = "TOKENMILL_URL_CREDENTIALS"


def scheme(url: str) -> str:
    """The lower-case scheme, or an empty string for a local path."""
    match = _SCHEME.match(url)
    return match[1].lower() if match else ""


def is_http(url: str) -> bool:
    return scheme(url) in ("http", "https")


def normalize(location: str | os.PathLike[str]) -> str:
    """An absolute path, or a URL with no credentials and no trailing slash. It is safe to print and to store."""
    url = os.fspath(location)
    if scheme(url) in ("file", "local"):
        url = url.split("://", 1)[1]
    if not scheme(url):
        return os.path.abspath(os.path.expanduser(url))
    if is_http(url):
        path, mark, query = url.partition("?")
        signed = bool(_SECRET_QUERY.search(mark + query))
    else:
        path, mark, query, signed = url, "", "", False
    prefix, rest = path.split("://", 1)
    path = f"{prefix}://{rest.rstrip('/')}"
    public = re.sub(r"://[^/]*:[^/]*@" if not is_http(url) else r"://[^/]*@", "://", path, count=1)
    if public != path or signed:
        os.environ[_VAULT] = json.dumps(_vault() | {public: [path, mark + query if signed else ""]})
    return public if signed else public + mark + query


def with_credentials(url: str) -> str:
    """The URL to request: `url` with what `normalize` took from it, or from a folder above it."""
    for public, (private, query) in sorted(_vault().items(), reverse=True):
        if url == public or url.startswith((public + "/", public + "?")):
            return private + url[len(public) :] + query
    return url


def redact(text: str) -> str:
    """Another library's message, without the credentials of any URL in it."""
    text = re.sub(r"://[^/\s]*@", "://", text)
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*", r"\1", text)


def join(root: str, name: str) -> str:
    path, mark, query = root.partition("?") if is_http(root) else (root, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def parent(url: str) -> str:
    return _path(url).rpartition("/")[0] or "/"


def base_name(url: str) -> str:
    return _path(url).rpartition("/")[2]


def _path(url: str) -> str:
    return url.partition("?")[0] if is_http(url) else url


def _vault() -> dict[str, list[str]]:
    return dict(json.loads(os.environ.get(_VAULT, "{}")))
