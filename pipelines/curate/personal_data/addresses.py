"""Public IP addresses, told from versions and from the numbers of sections."""

import bisect
import ipaddress
import re

from pipelines.curate.personal_data.masked_text import WORD_START, Found, MaskedText, any_of

IPV4 = re.compile(r"\.".join([r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"] * 4) + r"(?!\.?[0-9])")
_IPV6_START = r"2(?:00[1-3]|[468acAC][0-3][0-9a-fA-F]):[0-9a-fA-F]{1,4}:"  # The blocks that registries give out.
_IPV6 = re.compile(rf"{_IPV6_START}(?:[0-9a-fA-F]{{0,4}}:){{0,5}}:?[0-9A-Za-z]{{0,5}}(?:(?:\.[0-9]{{1,3}}){{3}})?")
_IPV6_GROUP_BEFORE = re.compile(r"(?<![0-9A-Za-z])[0-9a-fA-F]{1,4}::?\Z")
IP_TRIGGER = rf"{WORD_START}(?:\d{{1,3}}\.\d{{1,3}}\.\d{{1,3}}\.\d+(?:\.\d+)*|{_IPV6_START})"
# Spelled out, since what `ipaddress` calls global changes with Python's version.
_NOT_PUBLIC = """0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
    192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32"""
_NOT_PUBLIC_BORDERS = [
    border
    for network in map(ipaddress.ip_network, _NOT_PUBLIC.split())
    for border in (int(network[0]), int(network[-1]) + 1)
]
_RESOLVERS = ("8.8.8.8", "8.8.4.4", "1.1.1.1", "1.0.0.1", "9.9.9.9")
_THEN = r"""[\s\\"'_:=.(#>：]{0,8}(?:(?:is|to|of|number) )?\Z"""
_VERSION_BEFORE = re.compile(
    rf"(?:(?<![a-z])(?:v|ver|rv|chrome|firefox)|vers[iã][oóe]\w{{0,3}}|wersj\w|верси\w|版本号?|バージョン|버전){_THEN}"
    r"|[0-9]\.\Z",
    re.I,
)
_NUMBERED = any_of(
    r"""rev revision release\w* build firmware fw kernel patch driver sdk (?:sub)?sections? sect? chapters? clauses?
    paragraphs? tables? figures? appendix annex articles?
    spec oid \w*identifier ec abschnitt kapitel secci[oó]n? раздел\w* §"""
)
_NUMBERED_BEFORE = re.compile(rf"(?<![a-z]){_NUMBERED}{_THEN}", re.IGNORECASE)
_PRODUCT_BEFORE = re.compile(r"(?<![\w./-])[A-Za-z][\w-]*/\Z|[\w\]][=~<>!]=\Z", re.ASCII)
_PACKAGE_BEFORE = re.compile(r"[A-Za-z][_-]\Z|[~^]\Z|[<>]= ?\Z")
_ADDRESS_WORDS = any_of(
    r"""ips? ipv4 ip4 \w*addr\w* adresse host\w* dns \w*servers? resolver gateway ping proxy inet route via src dst
    subnet client peer remote connect\w* ssh telnet curl log(?:in|ged) requests? traffic blocked banned allow deny"""
)
_ADDRESS_BEFORE = re.compile(rf"(?<![a-z]){_ADDRESS_WORDS}(?![a-z])[^\n]{{0,24}}\Z|(?://|root@|admin@)\Z", re.I)
_ADDRESS_AFTER = re.compile(r":[0-9]{2}|/(?:8|[1-3][0-9])(?![0-9.])| port | - - ")
_VERSION_AFTER = re.compile(
    r"[A-Za-z]|[-+~._](?:rc|alpha|beta|dev|pre|post|git|dfsg|deb|ubuntu|final|release|snapshot|tar|tgz|zip|jar|exe)"
    r"(?![a-z])",
    re.IGNORECASE | re.ASCII,
)


def _is_public(address: int) -> bool:
    return bisect.bisect(_NOT_PUBLIC_BORDERS, address) % 2 == 0


def find_ip(text: MaskedText, start: int) -> Found | None:
    found = IPV4.match(text.whole, start)
    if not found:
        return _find_ipv6(text, start)
    parts, stop = bytes(map(int, found.groups())), found.end()
    if not _is_public(int.from_bytes(parts)) or _VERSION_AFTER.match(text.whole, stop):
        return None
    before, starts_low = text.before(start), parts[0] < 40
    if _VERSION_BEFORE.search(before, len(before) - 26) or (starts_low and _NUMBERED_BEFORE.search(before)):
        return None
    # Four small numbers are far more often a version or a section. One in 4,000 addresses looks so, and needs a cue.
    is_small = starts_low and (max(parts[1:]) < 24 or (max(parts[:2]) < 12 and parts[2] == 0))
    is_doubtful = (
        (is_small and found[0] not in _RESOLVERS)
        or not any(parts[1:])
        or text.is_drawing(start, stop)
        or parts.startswith((b"\x01\x03", b"\x02\x05"))  # Object identifiers.
        or (before.endswith(("/", "=")) and _PRODUCT_BEFORE.search(before))
        or (starts_low and _PACKAGE_BEFORE.search(before, len(before) - 3))
        or (starts_low and text.whole.startswith(". ", stop) and before[-1:] in "\n")  # A heading.
    )
    if is_doubtful and not (_ADDRESS_BEFORE.search(before) or _ADDRESS_AFTER.match(text.whole, stop)):
        return None
    return Found(start, stop, "<IP_ADDRESS>")


def _find_ipv6(text: MaskedText, start: int) -> Found | None:
    found = _IPV6.match(text.whole, start)
    if not found or _IPV6_GROUP_BEFORE.search(text.before(start)[-6:]):
        return None
    for spelled in (found[0], found[0].rpartition(":")[0]):  # A colon may follow, with a port or a word.
        try:
            address = int(ipaddress.IPv6Address(spelled))
        except ValueError:
            continue
        return Found(start, start + len(spelled), "<IP_ADDRESS>") if _is_public(address) else None
    return None
