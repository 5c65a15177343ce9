"""A page in UTF-8, by the rule of the HTML and Encoding standards."""

import re

# w3lib's own reading of the header misses a label in single quotes or with a colon, such as iso_8859-5:1988.
_LABEL = re.compile(r"""charset\s*=\s*["']?\s*([\w.:-]+)""", re.IGNORECASE | re.ASCII)


def as_utf8(body: bytes, content_type: str = "", default: str = "") -> bytes:
    """Convert by the byte order mark, else the HTTP header, else a meta tag or XML declaration, else `default`.

    Nothing is guessed from the bytes. A page in UTF-8 is left unchecked, since most of it is cut before it is decoded.
    """
    from w3lib import encoding

    marked, mark = encoding.read_bom(body)
    label = _LABEL.search(content_type)
    name = marked or (label and encoding.resolve_encoding(label[1])) or encoding.html_body_declared_encoding(body)
    name, content = name or default or "utf-8", body[len(mark or b"") :]
    return content if name == "utf-8" else encoded(encoding.to_unicode(content, name))


def encoded(html: str) -> bytes:
    """Give a text as UTF-8, with U+FFFD for a lone surrogate."""
    try:
        return html.encode()
    except UnicodeEncodeError:
        return html.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
