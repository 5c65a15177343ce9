import codecs

import pytest

from pipelines.read.extraction.charset import as_utf8


def decode_page(*arguments, **keywords):
    return as_utf8(*arguments, **keywords).decode("utf-8", "replace")


# Python's codec, a text that tells it from its neighbours, and the labels that pages use.
CASES = [
    ("utf-8", "naïve 日本 😀", "utf-8 utf8 unicode-1-1-utf-8"),
    (
        "cp1252",
        "“café” €5",
        "windows-1252 iso-8859-1 latin1 us-ascii ascii l1 cp1252 x-cp1252 iso_8859-1:1987 ansi_x3.4-1968",
    ),
    ("cp866", "Привет", "ibm866 866 cp866"),
    ("iso8859-2", "Łódź šťastný", "iso-8859-2 latin2 iso_8859-2:1987"),
    ("iso8859-3", "ĉiuĵaŭde", "iso-8859-3 latin3"),
    ("iso8859-4", "Rīga ķēniņš", "iso-8859-4 latin4"),
    ("iso8859-5", "Привет", "iso-8859-5 cyrillic iso_8859-5:1988"),
    ("iso8859-6", "مرحبا", "iso-8859-6 arabic iso-8859-6-i asmo-708"),
    ("iso8859-7", "Άλφα", "iso-8859-7 greek"),
    ("iso8859-8", "שלום", "iso-8859-8 iso-8859-8-i hebrew visual logical"),
    ("iso8859-10", "ŋŧĸ", "iso-8859-10 latin6"),
    ("iso8859-13", "„ąčęė“", "iso-8859-13"),
    ("iso8859-14", "ŵŷḃ", "iso-8859-14"),
    ("iso8859-15", "œuvre €", "iso-8859-15 l9"),
    ("iso8859-16", "șț", "iso-8859-16"),
    ("koi8-r", "Привет", "koi8-r koi8 koi"),
    ("koi8-u", "Україна", "koi8-u koi8-ru"),
    ("mac-roman", "café •", "macintosh mac x-mac-roman"),
    ("mac-cyrillic", "Привет", "x-mac-cyrillic x-mac-ukrainian"),
    ("cp874", "สวัสดี…", "windows-874 tis-620 iso-8859-11 dos-874"),
    ("cp1250", "Łódź šťastný", "windows-1250 x-cp1250"),
    ("cp1251", "Привет", "windows-1251 cp1251"),
    ("cp1253", "Άλφα", "windows-1253"),
    ("cp1254", "“İğne”", "windows-1254 iso-8859-9 latin5"),
    ("cp1255", "שלום ₪", "windows-1255"),
    ("cp1256", "مرحبا پ", "windows-1256"),
    ("cp1257", "„ąčęė“", "windows-1257"),
    ("cp1258", "đươ ₫", "windows-1258"),
    ("gb18030", "中文 镕 😀", "gb18030 gb2312 gbk x-gbk chinese gb_2312-80"),
    ("big5hkscs", "中文 嘅", "big5 big5-hkscs cn-big5 x-x-big5"),
    ("euc-jp", "日本語", "euc-jp x-euc-jp"),
    ("iso2022-jp", "日本語", "iso-2022-jp csiso2022jp"),
    ("cp932", "日本語 ①髙", "shift_jis shift-jis sjis x-sjis windows-31j ms_kanji ms932"),
    ("cp949", "한국어 똠", "euc-kr ks_c_5601-1987 korean windows-949"),
]


@pytest.mark.parametrize(("codec", "text", "labels"), CASES, ids=[case[0] for case in CASES])
def test_every_label_in_every_place(codec, text, labels):
    body = text.encode(codec)
    for label in labels.split():
        for header in f"text/html; charset={label}", f'text/html;CHARSET="{label.upper()}"':
            assert decode_page(body, header) == text, header
        for start in (
            f"<meta charset={label}>",
            f"<META CHARSET='{label.upper()}'/>",
            f'<meta content="text/html; charset={label}" http-equiv="Content-Type">',
            f'<?xml version="1.0" encoding="{label}"?>',
        ):
            assert decode_page(start.encode() + body, "text/html") == start + text
        assert decode_page(body, default=label) == text


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_comes_first(codec):
    page = "<meta charset=koi8-r>日本"
    assert decode_page(("\ufeff" + page).encode(codec), "text/html; charset=latin1") == page


def test_utf16_by_the_header():
    assert decode_page("日本".encode("utf-16-le"), "text/html; charset=utf-16") == "日本"
    assert decode_page("日本".encode("utf-16-be"), "text/html; charset=utf-16be") == "日本"


@pytest.mark.parametrize(
    ("header", "start", "codec"),
    [
        ("text/html; charset=koi8-r", "<meta charset=utf-8>", "koi8-r"),
        ("text/html; charset='koi8-r'", "", "koi8-r"),
        ("text/html; charset=none", "<meta charset=koi8-r>", "koi8-r"),
        ("text/html; charset=base64", "<meta charset=koi8-r>", "koi8-r"),
        ("", "<meta charset=utf-16>", "utf-8"),
        ("", "<!-- <meta charset=koi8-r> --><meta charset=windows-1251>", "cp1251"),
        ("", "<meta charset=none><meta charset=koi8-r>", "koi8-r"),
        ("", f"<head><script>{'go();' * 5000}</script><meta charset=koi8-r>", "koi8-r"),
    ],
    ids=range(8),
)
def test_which_declaration_counts(header, start, codec):
    assert decode_page((start + "Привет").encode(codec), header, default="latin1") == start + "Привет"


def test_nothing_is_guessed():
    assert decode_page("café au lait".encode("cp1252")) == "caf\ufffd au lait"
    assert decode_page(codecs.BOM_UTF8) == decode_page(b"") == ""
