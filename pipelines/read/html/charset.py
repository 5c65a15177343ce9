"""A page's bytes as text, by the rule of the HTML and Encoding standards."""


def decode_page(body: bytes, content_type: str = "", default: str = "") -> str:
    """Decode by the byte order mark, else the HTTP header, else a meta tag or XML declaration, else `default`.

    Nothing is guessed from the bytes, and those that are invalid become U+FFFD.
    """
    from w3lib import encoding

    marked, mark = encoding.read_bom(body)
    name = marked or encoding.http_content_type_encoding(content_type) or encoding.html_body_declared_encoding(body)
    return encoding.to_unicode(body[len(mark or b"") :], name or default or "utf-8")
