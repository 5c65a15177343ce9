"""Fill the templates. Every value is escaped, with its control characters spelled out."""

import datetime
import json
import re
import shlex
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import jinja2

from formats.dataset.column_types import as_text
from formats.storage import urls
from formats.text import visible
from schemas.errors import SettingsError
from schemas.units import format_size, plural

_WEB_URL = re.compile(r"https?://[^\s/\\]\S{0,4000}", re.IGNORECASE)
_ANY_URL = re.compile(r"\s*([a-z][a-z0-9+.-]*:\S|//)", re.IGNORECASE)
_LANGUAGE_TAG = re.compile(r"[A-Za-z]{2,3}")


class Page(NamedTuple):
    template: str
    values: dict[str, Any]
    status: int = 200


class Address(NamedTuple):
    """All that a page shows follows from its address."""

    path: str
    query: Mapping[str, str]

    def text(self, name: str) -> str:
        return self.query.get(name, "")

    def number(self, name: str, least: int = 0) -> int | None:
        if not (text := self.text(name).strip()):
            return None
        if not (re.fullmatch(r"[0-9]{1,15}", text) and int(text) >= least):
            raise SettingsError(f"`{name}` cannot be {text[:40]!r}. Give a whole number from {least}.")
        return int(text)

    def link(self, path: str, /, **query: Any) -> str:
        given = {name: value for name, value in query.items() if value is not None and value != ""}
        return f"{path}?{urlencode(given | {'token': self.query['token']}, quote_via=quote, errors='replace')}"

    def changed(self, /, **changes: Any) -> str:
        """Link to this page with some of its query changed. None takes a key out."""
        query = {name: value for name, value in self.query.items() if name != "token"}
        return self.link(self.path, **(query | changes))


def render(page: Page, address: Address, root: str) -> str:
    shared = {"address": address, "link": address.link, "root": root, "name": urls.base_name(root)}
    return _environment().get_template(f"{page.template}.html").render(shared | page.values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "count": "{:,}".format,
        "plural": plural,
        "size": format_size,
        "share": _share,
        "value": _value,
        "shell": shlex.quote,
        "setting": lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
        "language": lambda value: value if isinstance(value, str) and _LANGUAGE_TAG.fullmatch(value) else "",
    }
    environment.tests["web_url"] = lambda value: (
        isinstance(value, str) and _WEB_URL.fullmatch(value) and value.isprintable()
    )
    environment.tests["url"] = lambda value: isinstance(value, str) and _ANY_URL.match(value)
    return environment


def _share(part: float, whole: float) -> str:
    """Say 0% and 100% only of none and all."""
    text = f"{part / (whole or 1):.1%}"
    return {"0.0%": "<0.1%" if part else "0%", "100.0%": ">99.9%" if part < whole else "100%"}.get(text, text)


def _value(value: Any, most: int = 120) -> str:
    if value is None:
        return "null"
    if isinstance(value, float):
        return f"{value:.7g}" if abs(value) < 1e4 else f"{value:.15g}"
    text = str(value) if isinstance(value, datetime.datetime) else as_text(value)
    return text if len(text) <= most else f"{text[:most]}… ({len(text):,} characters)"
