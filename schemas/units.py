"""Sizes and counts as people write and read them."""

import re
from decimal import Decimal

_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)")
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def _parse(text: str, units: dict[str, int], expected: str) -> Decimal:
    match = _QUANTITY.fullmatch(text.strip().lower().replace("_", ""))
    if not match or match[2] not in units:
        raise ValueError(f"expected {expected}")
    return Decimal(match[1]) * units[match[2]]


def parse_size(text: str) -> int:
    """Read the bytes in `64MB` (powers of 1000), `256MiB` (powers of 1024) or a bare number."""
    return int(_parse(text, _SIZE_UNITS, "a size such as 4096, 64MB or 2GiB"))


def parse_count(text: str) -> int:
    """Read the whole number in `2000`, `2e3`, `2k` or `1.5B`."""
    expected = "a whole number such as 2000, 2e3 or 10M"
    value = _parse(text, _COUNT_UNITS, expected)
    if value != int(value):
        raise ValueError(f"expected {expected}")
    return int(value)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} PB"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    for limit, length, unit in ((5400, 60, "min"), (172800, 3600, "h")):
        if seconds < limit:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds / 86400:,.1f} days"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: list[str], limit: int = 5) -> str:
    """List the first few names, and count the rest."""
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
