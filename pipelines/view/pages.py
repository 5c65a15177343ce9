"""For each address, the function of `browse` to call and the template to fill. A redirect is its new address."""

import secrets
from collections.abc import Callable
from typing import Any

from pipelines.tools.browse.browser import DatasetBrowser
from pipelines.tools.browse.listing import Selection, list_documents, list_drops, list_rejects
from pipelines.tools.browse.overview import overview
from pipelines.tools.browse.records import DropView, view_document, view_record
from pipelines.tools.browse.text import WINDOW
from pipelines.tools.browse.threshold import cut_fields, group_fields, try_cut
from pipelines.tools.fates import places_named
from pipelines.view.rendering import Address, Page
from schemas.errors import DamagedError, DatasetError, SettingsError, StorageError, TokenizerError, TokenmillError
from schemas.results import funnel_of

_FAILURES = {
    DamagedError: ("A file of the dataset is damaged", 500),
    DatasetError: ("The dataset cannot be opened", 500),
    StorageError: ("The dataset's store cannot be read", 502),
    SettingsError: ("This cannot be shown", 400),
    TokenizerError: ("This cannot be shown", 400),
    TokenmillError: ("This page failed", 500),
}


def page_at(address: Address, browser: DatasetBrowser) -> Page | str:
    if address.path not in _PAGES:
        return Page("failure", {"title": "No such page", "message": "The viewer has no page at this address."}, 404)
    return _PAGES[address.path](address, browser)


def failure(error: TokenmillError) -> Page:
    title, status = next(entry for kind, entry in _FAILURES.items() if isinstance(error, kind))
    return Page("failure", {"title": title, "message": str(error)}, status)


def _overview(address: Address, browser: DatasetBrowser) -> Page:
    dataset = browser.current()
    found = overview(dataset, of_all_shards=bool(address.text("all")))
    return Page("overview", {"dataset": dataset, "overview": found, "funnel": funnel_of(found.summary)})


def _documents(address: Address, browser: DatasetBrowser) -> Page | str:
    dataset = browser.current()
    values = {"dataset": dataset, "table": dataset.documents}
    return _listed("documents", values, address, lambda chosen: list_documents(dataset, browser.conditions, chosen))


def _drops(address: Address, browser: DatasetBrowser) -> Page | str:
    dataset = browser.current()
    values = {"dataset": dataset, "table": dataset.drops}
    return _listed("drops", values, address, lambda chosen: list_drops(dataset, browser.conditions, chosen))


def _listed(template: str, values: dict[str, Any], address: Address, list_: Callable[[Selection], Any]) -> Page | str:
    if address.text("seed") == "new":
        return address.changed(seed=secrets.randbelow(1_000_000), sort=None, order=None, page=None)
    selection = Selection(
        where=address.text("where").strip(),
        search=address.text("search"),
        reason=address.text("reason"),
        sort=address.text("sort"),
        descending=address.text("order") == "descending",
        seed=address.number("seed"),
        page=address.number("page", least=1) or 1,
        counts_all=bool(address.text("all")),
    )
    return _beside_its_form(template, values | {"selection": selection}, lambda: list_(selection))


def _rejects(address: Address, browser: DatasetBrowser) -> Page:
    dataset, page = browser.current(), address.number("page", least=1) or 1
    rejects, listing = list_rejects(dataset, page)
    return Page("rejects", {"dataset": dataset, "rejects": rejects, "result": listing, "page": page})


def _threshold(address: Address, browser: DatasetBrowser) -> Page:
    dataset, keeps_high = browser.current(), address.text("keep") != "low"
    values = {"dataset": dataset, "fields": cut_fields(dataset), "groups": group_fields(dataset)}
    column, value, group = map(address.text, ("column", "cut", "by"))
    return _beside_its_form("threshold", values, lambda: try_cut(dataset, column, value, keeps_high, group))


def _beside_its_form(template: str, values: dict[str, Any], work: Callable[[], Any]) -> Page:
    """Show a mistake in a form beside the form, so that it can be mended."""
    try:
        return Page(template, values | {"result": work(), "mistake": None})
    except (SettingsError, TokenizerError) as error:
        return Page(template, values | {"result": None, "mistake": str(error)}, 400)


def _document(address: Address, browser: DatasetBrowser) -> Page:
    dataset, split, number = browser.current(), address.text("split") or "train", address.number("number") or 0
    start, search, has_borders = address.number("start"), address.text("search"), bool(address.text("borders"))
    document = view_document(dataset, split, number, start, search, has_borders)
    return Page("document", {"dataset": dataset, "document": document, "window": WINDOW})


def _record(address: Address, browser: DatasetBrowser) -> Page | str:
    dataset, file, line = browser.current(), address.text("file"), address.number("line", least=1) or 1
    record = view_record(dataset, file, line, address.number("copy") or 0, address.number("start"))
    if isinstance(record, DropView):
        return Page("drop", {"dataset": dataset, "record": record, "window": WINDOW})
    if record.split:
        return address.link("/document", split=record.split, number=record.number)
    return Page("record", {"dataset": dataset, "file": file, "line": line, "reason": record.reason})


def _why(address: Address, browser: DatasetBrowser) -> Page | str:
    places = places_named(browser.current().snapshot, address.text("record").strip())
    if len(places) > 1:
        return Page("places", {"places": places})
    return address.link("/record", file=places[0][0], line=places[0][1])


_PAGES: dict[str, Callable[[Address, DatasetBrowser], Page | str]] = {
    "/": _overview,
    "/documents": _documents,
    "/document": _document,
    "/drops": _drops,
    "/rejects": _rejects,
    "/record": _record,
    "/why": _why,
    "/threshold": _threshold,
}
