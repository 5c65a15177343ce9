"""The main text of a page."""

from importlib.metadata import version
from typing import Literal

Method = Literal["fast", "precise"]
_RULES = 1


def main_text(html: str, method: Method) -> str:
    if method == "fast":
        from resiliparse.extract.html2text import extract_plain_text

        options = {"list_bullets": False, "alt_texts": False, "comments": False, "post_meta": False}
        return str(extract_plain_text(html, main_content=True, **options))
    from trafilatura import extract

    return extract(html, favor_precision=True, include_comments=False) or ""


def extractor_version(method: Method) -> str:
    library = "resiliparse" if method == "fast" else "trafilatura"
    return f"{library} {version(library)}, rules {_RULES}"
