import ipaddress
import itertools
import json
import random

import pytest

from pipelines.curate import personal_data
from pipelines.curate.personal_data import masked

KINDS = ["email", "ip", "phone", "secret"]
STAND_INS = {"email": "<EMAIL>", "ip": "<IP_ADDRESS>", "phone": "<PHONE>", "secret": "<SECRET>"}


def noise(size):
    return ("Qx7Lm2Vt9Bn4" * 20)[:size]


HEAD, FOOT = (f"-----{word} RSA PRIVATE " + "KEY-----" for word in ("BEGIN", "END"))
PRIVATE_KEY = "\n".join([HEAD, noise(64), "+/" + noise(62), "Ab9==", FOOT])
PERSONAL = {
    "email": [
        *["ada@example.com", "a@b.co", "Ada.Byron+news@mail.example.co.uk", "ADA@EXAMPLE.ORG", "o'brien@example.ie"],
        *[
            "ada%40example.com",
            "ada%2Bnews%40example.com",
            "josé@correo.example.es",
            "info@müller-bau.de",
            "12345@qq.com",
        ],
        *[
            "иван@пример.рф",
            "ada@xn--bcher-kva.example",
            "ada_b@example.photography",
            "संपर्क@उदाहरण.भारत",
            "用户@例子.中国",
        ],
    ],
    "ip": [
        *[
            "93.184.216.34",
            "8.8.8.8",
            "172.32.0.1",
            "223.255.255.254",
            "23.45.67.89",
            "2606:4700::1111",
            "2a00:1450:4001:814::",
        ],
        "2001:4860:4860:0000:0000:0000:0000:8888",
    ],
    "phone": [
        *["+1 202 555 0143", "+1 (202) 555-0143", "+12025550143", "+44 20 7946 0958", "+44 (0)20 7946 0958"],
        *["+49 30 901820", "+33 1 99 00 27 41", "+33.1.99.00.27.41", "+81-3-5555-0143", "+86 138 5555 0143"],
        *["+91 98765 43210", "+7 (495) 555-01-43", "+34 612 345 678", "(+44) 20 7946 0958", "0049 30 9018203"],
        *["(202) 555-0143", "202-555-0143", "202.555.0143", "1-800-555-0143", "555-123-4567", "%2B12025550143"],
        *["020 7946 0958", "07700 900123", "(020) 7946 0958", "0161 496 0321", "030 23125123", "030/23125123"],
        *["0171-3920012", "089 / 999 981 23", "01 99 00 27 41", "06.39.98.12.34", "01 23 45 67 89", "03-5555-0143"],
        *[
            "090-5555-0143",
            "０３－５５５５－０１４３",
            "010-55550143",
            "138 5555 0143",
            "98765 43210",
            "(11) 95555-0143",
        ],
        "+33\xa01\xa099\xa000\xa027\xa041",
    ],
    "secret": [
        *["AK" + "IA" + noise(16).upper(), "gh" + "p_" + noise(36), "github" + "_pat_" + noise(22) + "_" + noise(59)],
        *["gl" + "pat-" + noise(20), "xo" + "xb-1234567890-1234567890-" + noise(24), "AI" + "za" + noise(35)],
        *["sk" + "_live_" + noise(24), "sk" + "-" + noise(48), "sk" + "-proj-" + noise(40) + "_-" + noise(40)],
        *["sk" + "-ant-api03-" + noise(95), "hf" + "_" + noise(34), "np" + "m_" + noise(36), PRIVATE_KEY],
        *["py" + "pi-AgE" + noise(90), "ey" + f"J{noise(30)}.ey" + f"J{noise(50)}.{noise(43)}"],
    ],
}
ITEMS = [(kind, item) for kind, items in PERSONAL.items() for item in items]
HARMLESS = [
    *["version 93.184.216.34", "version 1.2.3.4", "v10.0.19041.1", "v23.45.67.89", "Chrome/120.0.0.0", "1.2.3.4.5"],
    *["foo==1.2.3.4", "foo==23.45.67.89", '__version__ = "24.31.0.77"', "Section 3.2.1.4", "Section 3.2.1.44"],
    *["11.2.3.1. Title", "11.2.3.31. Title", "see 7.1.7.6", "1.3.6.1.4.1.311", "2.5.29.37", "tool-4.31.2.77.tar.gz"],
    *["10.1.2.3", "127.0.0.1", "192.168.1.1", "169.254.1.1", "224.0.0.251", "255.255.255.0", "203.0.113.7", "0.0.0.0"],
    *["999.1.2.3", "93.184.216.345", "::1", "fe80::1", "ff02::2", "2001:db8::1", "fd00:2001:4860::1", "dead::beef"],
    *["2024-01-15", "15.01.2024", "01/15/2024 10:30", "01-02-2024 1030", "2024-01-15T10:30:00+02:00", "1914-1918"],
    *["03.04.05 10.30", "20240115103000", "10:30:45.123456", "+0200 2024", "Mon, 01 Jan 2024 10:30:00 +0100"],
    *["ISBN 0-306-40615-2", "ISBN 978-3-16-148410-0", "ISBN 01-9852-6636", "0306406152", "02134-1234", "078-05-1120"],
    *["$1,234,567.89", "1 234 567,89 €", "1.234.567.890", "+1 000 000", "+33 000 000 000", "+12 345 678 901"],
    *["256 512 1024", "100 200 3000 400", "12 020 7946 0958 17", "01 02 03 04 05", "60000-70000", "65534 65535"],
    *["48.858370, 2.294481", "+48.858370 +2.294481", "+33.868820 151.2093", "x+12025550143", "+2147483647"],
    *["M20.15 10.26a.65.65 0 01.65.65.66.66 0", "c0 .7.23 1.31.67 1.86.44.54 1.01", "ObjectIdentifier('1.3.101.112')"],
    *["0110 1001 0110", 'id="text202-7-5-1-2-3-7-2"', '"call": 1700000000', "A@B.cpu", "Firefox 115.0.2.1"],
    *["1700000000", "4111 1111 1111 1111", "call 8048390", "mobile 1 000 000 users", "saxophone (1814-1894)"],
    *["@app.route('/')", "+@pytest.mark.slow", "a@b.T", "a@b.mT", "x@w.to(device)", "x@self.proj", "attn@v.view(2)"],
    *["pkg@1.2.3", "@scope/pkg@1.2.3-beta.one", "logo@2x.png", "git@github.com:org/repo", "getty@tty1.service"],
    *["ssh://deploy@example.com/repo", "std::vector", "a[1::2]", "a[2000::2]", "a[2001:2010:2]", "00:1a:2b:3c:4d:5e"],
    *["123e4567-e89b-12d3-a456-426614174000", "01234567-0123-4567-8901-012345678901", "d41d8cd98f00b204e9800998ecf8"],
    *[
        "task-" + noise(40),
        "sk-learn-is-a-library-for-machine-learning-in-python",
        "hf_hub_download",
        "npm_config_cache",
    ],
    *["https://user:${PASSWORD}@localhost/", "http://localhost:8080/a:b@c", f'if line == "{HEAD}": read(lines)'],
]


def one(text, kinds=KINDS):
    return masked([text], kinds)[0][0]


def changes(pairs):
    """Give the texts that do not become what is expected, with what they become."""
    results, _ = masked([text for text, _ in pairs], KINDS)
    return [(text, result) for (text, expected), result in zip(pairs, results, strict=True) if result != expected]


@pytest.mark.parametrize(
    "frame",
    [
        "{}",
        "Write to {}.",
        "({})",
        "[{}]",
        '"{}"',
        "{}, {}; {}",
        "{} or {}",
        "a\n{}\n{}\nb",
        "7,{},35",
        "é \ud800 {} \udfff",
    ],
)
def test_each_spelling_is_replaced_wherever_it_stands(frame):
    assert not changes([(frame.replace("{}", item), frame.replace("{}", STAND_INS[kind])) for kind, item in ITEMS])


@pytest.mark.parametrize("frame", ["请联系{}谢谢", "連絡は{}まで", "ติดต่อ{}ครับ", "메일{}입니다"])
def test_text_without_spaces_is_not_swallowed(frame):
    items = [(kind, item) for kind, item in ITEMS if not item.startswith("用户")]
    assert not changes([(frame.format(item), frame.format(STAND_INS[kind])) for kind, item in items])


@pytest.mark.parametrize("frame", ["{}", "It is {}.", "a\n{}\nb"])
def test_versions_dates_numbers_and_code_are_left_alone(frame):
    texts = [frame.replace("{}", text) for text in HARMLESS if "Title" not in text or "It" not in frame]
    assert not changes([(text, text) for text in texts])


def test_what_needs_its_surroundings():
    assert not changes(
        [
            ("020 7946 0958 020 7946 0959 +44 20 7946 0958 8.8.8.8", "<PHONE> <PHONE> <PHONE> <IP_ADDRESS>"),
            ("tel:+44%2020%207946%200958", "tel:<PHONE>"),
            ("Ask for Ada on 202 555 0143.", "Ask for Ada on <PHONE>."),
            ("to%253Dada%2540example.com ada&#64;example.com ada\\u0040example.com", "to%253D<EMAIL> <EMAIL> <EMAIL>"),
            ("tel:2025550143", "tel:<PHONE>"),
            ("Phone number:\n202 555 0143 (office)", "Phone number:\n<PHONE> (office)"),
            ("Call me at 555-0143.", "Call me at <PHONE>."),
            ("<phone>2025550143</phone>", "<phone><PHONE></phone>"),
            ("手机号：13855550143。", "手机号：<PHONE>。"),
            ("Phone: +1.2025550143", "Phone: <PHONE>"),
            ("Fax: 202-555-0143. (2000-02-09)", "Fax: <PHONE>. (2000-02-09)"),
            ("David 202-555-0143x12", "David <PHONE>x12"),
            ("+1 202 555 0143 24 hours", "<PHONE> 24 hours"),
            ("93.184.216.34:8080 [2606:4700::1111]:443", "<IP_ADDRESS>:8080 [<IP_ADDRESS>]:443"),
            ("2606:4700::1111: refused, ::ffff:93.184.216.34", "<IP_ADDRESS>: refused, ::ffff:<IP_ADDRESS>"),
            ("ping 1.2.3.4, http://5.6.7.8/", "ping <IP_ADDRESS>, http://<IP_ADDRESS>/"),
            ("ip.addr==93.184.216.34", "ip.addr==<IP_ADDRESS>"),
            ("kernel: 93.184.216.34 sent", "kernel: <IP_ADDRESS> sent"),
            ("?to=%22ada%40example.com%22&x=1", "?to=%22<EMAIL>%22&x=1"),
            ("mailto:ada@example.com?subject=x", "mailto:<EMAIL>?subject=x"),
            ("Or...ada@example.com.Then wait", "Or...<EMAIL>.Then wait"),
            ("请联系我们的客服@例子.中国", "请联系我们的<EMAIL>"),
            ("2025550143@example.com", "<EMAIL>"),
            ("postgres://app:hun@ter2@db.example.com/x", "postgres://app:<SECRET>@db.example.com/x"),
            ("redis://:hunter2@93.184.216.34:6379", "redis://:<SECRET>@<IP_ADDRESS>:6379"),
            ("aws_secret_access_key = " + noise(38) + "/+", "aws_secret_access_key = <SECRET>"),
            ('{"SecretAccessKey": "' + noise(40) + '"}', '{"SecretAccessKey": "<SECRET>"}'),
        ]
    )


def test_a_private_key_goes_whole_also_when_it_is_cut_short():
    lines = PRIVATE_KEY.splitlines()
    encrypted = [HEAD, "Proc-Type: 4,ENCRYPTED", "DEK-Info: AES-128-CBC,0A1B", "", *lines[1:]]
    assert not changes(
        [
            ("\r\n".join(encrypted) + "\nrest", "<SECRET>\nrest"),
            ("key: |\n" + "".join(f"    {line}\n" for line in lines), "key: |\n    <SECRET>\n"),
            ('key = "' + '\\n" +\n  "'.join(lines) + '";', 'key = "<SECRET>";'),
            (" ".join(lines), "<SECRET>"),
            ("\n".join([HEAD, *[noise(64)] * 500, FOOT, "rest"]), "<SECRET>\nrest"),
            (PRIVATE_KEY[:105], "<SECRET>"),
            ("\n".join(lines[:3]) + "\n\nWhy does it fail?", "<SECRET>\n\nWhy does it fail?"),
            (json.dumps([PRIVATE_KEY[:105], noise(30)]), json.dumps(["<SECRET>", noise(30)])),
            (json.dumps({"a": "\n".join(lines[:3]), "b": 1}), json.dumps({"a": "<SECRET>", "b": 1})),
        ]
    )


@pytest.mark.parametrize("depth", [1, 2])
def test_json_stays_valid_and_keeps_its_escapes(depth):
    def dumped(item):
        text = f'a\n{item}\t{item} "{item}" <{item}>'
        for _ in range(depth):
            text = json.dumps({"text": text}).replace("<a", "\\u003ca")
        return text

    def loaded(text):
        for _ in range(depth):
            text = json.loads(text)["text"]
        return text

    items = [(kind, item) for kind, item in ITEMS if item.isascii() or item.startswith(("jos", "info"))]
    results, _ = masked([dumped(item) for _, item in items], KINDS)
    assert [loaded(result) for result in results] == [loaded(dumped(STAND_INS[kind])) for kind, _ in items]


def test_a_phone_number_that_is_a_json_number_becomes_null():
    assert json.loads(one('{"phone": 2025550143, "home_phone": "2025550143"}')) == {
        "phone": None,
        "home_phone": "<PHONE>",
    }


def test_an_address_is_replaced_if_the_standard_library_calls_it_public():
    rng = random.Random(0)
    firsts = [0, 10, 100, 127, 169, 172, 192, 198, 203, 224, 240, *range(1, 256, 7)]
    addresses = [ipaddress.ip_address(rng.choice(firsts) << 24 | rng.getrandbits(24)) for _ in range(3000)]
    for first in [0x2001_4860, 0x2001_0DB8, 0x2400_CB00, 0x2606_4700, 0x2A03_2880, 0xFE80_0000, 0xFD12_0001] * 100:
        groups = b"".join(rng.choice([bytes(2), rng.randbytes(2)]) for _ in range(6))
        addresses.append(ipaddress.ip_address(first.to_bytes(4) + groups))
    _, counts = masked([f"host {address} is up" for address in addresses], ["ip"])
    assert counts["ip"] == [address.is_global and not address.is_multicast for address in addresses]


def test_only_the_kinds_that_are_asked_for_are_replaced_and_counted():
    texts = ["", "ada@example.com bob@example.com 8.8.8.8", "nothing", "202-555-0143"]
    assert masked(texts, ["phone", "email"]) == (
        ["", "<EMAIL> <EMAIL> 8.8.8.8", "nothing", "<PHONE>"],
        {"phone": [0, 0, 0, 1], "email": [0, 2, 0, 0]},
    )
    assert masked(texts, []) == (texts, {})
    assert masked([], ["ip"]) == ([], {"ip": []})
    with pytest.raises(ValueError, match="'name' is none of"):
        masked(texts, ["name"])


def jumbles(seed, count):
    rng = random.Random(seed)
    glue = [
        "",
        "",
        " ",
        " ",
        "\n",
        ".",
        ",",
        ":",
        "-",
        "_",
        "@",
        "/",
        "+",
        "(",
        "\\n",
        "%20",
        "tel ",
        "ip ",
        "v",
        "7",
        "字",
    ]
    glue.append("\n" + "some words\n" * 40)
    parts = [item for _, item in ITEMS] * 2 + HARMLESS
    return ["".join(rng.choice(parts) + rng.choice(glue) for _ in range(rng.randint(1, 8))) for _ in range(count)]


def test_masking_twice_changes_nothing_and_the_counts_are_those_of_the_stand_ins():
    results, counts = masked(jumbles(1, 3000), KINDS)
    assert not changes([(result, result) for result in results])
    assert counts == {kind: [result.count(STAND_INS[kind]) for result in results] for kind in KINDS}


def test_neither_the_batch_nor_the_order_of_kinds_decides_anything():
    texts = jumbles(2, 40)
    results, counts = masked(texts, KINDS)
    assert [one(text) for text in texts] == results
    for kinds in itertools.permutations(KINDS):
        assert masked(texts, kinds) == (results, counts)


def test_reading_only_some_lines_gives_what_reading_all_gives():
    texts = jumbles(3, 2000)
    whole = list(texts)
    personal_data._mask_passages(whole, list(personal_data._KINDS))
    assert masked(texts, KINDS)[0] == whole


@pytest.mark.parametrize(
    "unit", ["a", "a.", "a@", "1.", "1 ", ":", "-----BEGIN", HEAD, "eyJaaaaaaaaa--", "://a:", "sk-", "+1 "]
)
def test_a_long_repetition_is_left_alone(unit):
    text = unit * (300_000 // len(unit))  # A quadratic search would take minutes.
    assert one(text) == text


@pytest.mark.parametrize("item", ["ada@example.com ", "+12025550143", "93.184.216.34,", "gh" + f"p_{noise(36)}-"])
def test_a_long_run_of_matches_is_replaced(item):
    assert sum(sum(counts) for counts in masked([item * 3000], KINDS)[1].values()) == 3000
