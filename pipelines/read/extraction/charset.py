"""A page's bytes as text, by the rule of the HTML and Encoding standards."""

import re

# w3lib's own reading of the header misses a label in single quotes or with a colon, such as iso_8859-5:1988.
_LABEL = re.compile(r"""charset\s*=\s*["']?\s*([\w.:-]+)""", re.IGNORECASE | re.ASCII)


def decode_page(body: bytes, content_type: str = "", default: str = "") -> str:
    """Decode by the byte order mark, else the HTTP header, else a meta tag or XML declaration, else `default`.

    Nothing is guessed from the bytes, and those that are invalid become U+FFFD.
    """
    from w3lib import encoding

    marked, mark = encoding.read_bom(body)
    label = _LABEL.search(content_type)
    name = marked or (label and encoding.resolve_encoding(label[1])) or encoding.html_body_declared_encoding(body)
    return encoding.to_unicode(body[len(mark or b"") :], name or default or "utf-8")
