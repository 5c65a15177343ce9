"""`--block-domains`: drop the pages of some domains and their subdomains, by the host of their URL."""

import contextlib
import io
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import unquote

import xxhash

from formats.hashes import hash_bytes
from pipelines.curate.curator import Context, Curator, Plan, without_column
from schemas.curation_stages import WorksOn
from schemas.errors import InputError, SettingsError
from schemas.settings import Config, about
from schemas.units import some

if TYPE_CHECKING:
    from formats.dataset import Snapshot
    from pipelines.curate.batch import Batch
    from schemas.sources import Source


_HOST = re.compile(
    r"""[\s<"']*(?:(?:[a-z][a-z0-9+.-]*:)?[/\\]{2,}|https?:[/\\]?)?(?:[^/?#\\]*@)?(\[[^\]]*\]|[^/?#:\\\s>"']*)(.*)""",
    re.DOTALL,
)
_DOMAIN = re.compile(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\]")
# What lists put around a domain: the address of a hosts file, a wildcard, and the marks of an ad blocker's rule.
_ENTRY = re.compile(
    r"""(?:(?:0\.0\.0\.0|127\.0\.0\.1|::1?)\s+)?["']?(?:\|\||\*?\.)?(\S*?)\^?["']?[,;\s]*(?:(?<!\S)#.*)?"""
)
_HEADERS = ("domain", "domains", "host", "hosts", "url", "urls")


class BlockDomains(Curator):
    """The list travels as the sorted 64-bit hashes of its domains: 40 MB for five million."""

    class Flags(Config, frozen=True, kw_only=True):
        block_domains: Annotated[
            tuple[str, ...],
            about("Drop the pages of the domains in this file, and of their subdomains. Repeatable.", names="records"),
        ] = ()
        url_field: Annotated[str, about("With --block-domains: the field or column with the URL.")] = "url"

        def __post_init__(self) -> None:
            if self.url_field != "url" and not self.block_domains:
                raise SettingsError("--url-field names the field for --block-domains. Add --block-domains FILE.")

    reasons = ("blocked",)
    is_private = True

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        self._hashes, self._path = memoryview(data).cast("Q"), settings.get("path", [])
        self.fields = _spellings(settings["url_field"])
        self._is_blocked = lru_cache(1 << 16)(self._is_listed)

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        path = _url_column(context.dataset, flags.url_field) if context.dataset else []
        hashes = _read_lists(flags.block_domains)
        settings = {
            "blocked_domains": {"hash": hash_bytes(hashes), "domains": len(hashes) // 8},
            "url_field": flags.url_field,
        }
        works_on: WorksOn = "documents" if path else "records"
        return Plan(settings, {"path": path}, hashes, reads_text=False, reads_columns=bool(path), works_on=works_on)

    def drops_record(self, record: Mapping[str, Any], counts: Counter[str]) -> str | None:
        from pipelines.curate.fields import field_in

        return "blocked" if self._has_blocked([field_in(record, path) for path in self.fields], counts) else None

    def apply(self, batch: "Batch") -> None:
        urls = batch.column(*self._path).to_pylist()
        batch.drop([self._has_blocked([url], batch.counts) for url in urls], "blocked")

    @classmethod
    def review(cls, settings: Mapping[str, Any], counts: Counter[str]) -> list[str]:
        field = settings["url_field"]
        if not counts["with a host"]:
            raise InputError(
                f"--block-domains found no URL in the field {field!r}, so nothing was committed. "
                "Name the field that has them with --url-field."
            )
        warnings = [] if counts["blocked"] else ["--block-domains dropped nothing: no page is of a domain in the list."]
        if counts["without a host"]:
            warnings.append(f"--block-domains cannot check the records that have no URL in {field!r}, so they stay.")
        return warnings

    def _has_blocked(self, values: Iterable[Any], counts: Counter[str]) -> bool:
        urls = (url for value in values for url in (value if isinstance(value, list) else [value]))
        hosts = [host for url in urls if isinstance(url, str) and (host := _split_host(url)[0])]
        counts["with a host" if hosts else "without a host"] += 1
        is_blocked = any(map(self._is_blocked, hosts))
        counts["blocked"] += is_blocked
        return is_blocked

    def _is_listed(self, host: str) -> bool:
        domain = _canonical(host)
        while domain:
            wanted = xxhash.xxh3_64_intdigest(domain.encode())
            place = bisect_left(self._hashes, wanted)
            if place < len(self._hashes) and self._hashes[place] == wanted:
                return True
            domain = domain.partition(".")[2]
        return False


def _split_host(url: str) -> tuple[str, str]:
    """Give a URL's host, in lower case, and what follows it. The scheme may be missing."""
    match = _HOST.match(url.lower())
    assert match, "every part is optional"
    return match[1], match[2]


def _canonical(host: str) -> str:
    """Spell a host in ASCII, as a browser would look it up."""
    host = unquote(host).lower()
    if not host.isascii():
        import yarl

        with contextlib.suppress(ValueError):
            host = yarl.URL.build(host=host).raw_host or host
    return host.rstrip(".")


def _spellings(field: str) -> tuple[str, ...]:
    """One file's header may say `URL` where another's says `url`."""
    return tuple(dict.fromkeys((field, field.lower(), field.upper(), field.capitalize())))


def _url_column(dataset: "Snapshot", field: str) -> list[str]:
    from formats.dataset.columns import column_path, document_schema, first_spellings
    from pipelines.read.arrow_rows import column_paths

    schema = document_schema(dataset.manifest)
    if path := column_path(schema, first_spellings(schema.names).get(field.lower(), field)):
        return path
    raise without_column("--block-domains, unless --url-field names another,", field, column_paths(schema))


def _read_lists(files: Sequence[str]) -> bytes:
    import numpy as np

    from pipelines.read.inputs import find_sources

    sources = [source for file in files for source in find_sources([file], ()).sources]
    domains = (domain.encode() for source in sources for domain in _domains_in(source))
    hashes = np.sort(np.fromiter(map(xxhash.xxh3_64_intdigest, domains), "<u8"))
    if not len(hashes):
        raise InputError(
            f"--block-domains found no domain in {some([source.url for source in sources])}. Write one on each line."
        )
    return bytes(hashes[np.diff(hashes, prepend=~hashes[:1]) != 0].data)


def _domains_in(source: "Source") -> Iterator[str]:
    from pipelines.read.archives import open_source
    from pipelines.read.heads import content_of

    is_plain = _DOMAIN.fullmatch
    with open_source(source) as file, io.TextIOWrapper(content_of(file, source), "utf-8-sig", "replace") as lines:
        for number, line in enumerate(lines, 1):
            entry = line.strip().lower()
            if is_plain(entry):
                if number > 1 or entry not in _HEADERS:
                    yield entry
            elif entry.strip(",;") and not entry.startswith(("#", "!")):
                yield _domain_of(entry, f"{source.url}, line {number}")


def _domain_of(entry: str, place: str) -> str:
    match = _ENTRY.fullmatch(entry)
    host, rest = _split_host(match[1]) if match else ("", "")
    domain = _canonical(host)
    if not _DOMAIN.fullmatch(domain):
        raise InputError(
            f"{place}: {entry[:80]!r} is not one domain. Write one on each line, or begin the line with #."
        )
    if not re.fullmatch(r"(:\d+)?/?", rest):
        raise InputError(
            f"{place}: {entry[:80]!r} names a part of a site, and --block-domains would drop all of it. "
            f"Write {domain} for that, or drop single pages with --where."
        )
    return domain
