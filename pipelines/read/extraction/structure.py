"""Rewrite a parsed page so that code, tables, formulas and lists survive either extractor.

Both extractors collapse white space and judge each element by its class. So each code block, table and formula becomes
one text, with stand-ins for its white space that `tidied` turns back.
"""

import re
from typing import Any

Node = Any  # resiliparse is imported lazily.

# A stand-in starts with a symbol that is printable, as trafilatura requires, and that no language writes.
_ESCAPE = "\u2bfa"
_SPACE, _TAB, _NEWLINE, _BLOCK_EDGE, NOTHING = (_ESCAPE + letter for letter in "stnbz")
_CELL_SEPARATOR = " | "
_MAX_COLUMN_SPAN = 20
_LONGEST_CELL = 600
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1b\x7f-\x9f\xad\ufeff]")

_HIDDEN = '[hidden], [style*="display:none"], [style*="display: none"]'
_EDITED = "math, script, img[class*=tex], sup, sub, pre, code:not(pre *, code *), table, time, li label"
_LINE_NUMBERS = ".linenos, .lineno, .lnt, .ln, .gutter, .rouge-gutter, .line-numbers-rows, .blob-num, .hljs-ln-numbers"
_RENDERED_FORMULAS = ".MathJax_Preview, .MathJax, .MathJax_Display, .MathJax_SVG, .MathJax_SVG_Display, .MathJax_CHTML"
_FORMULA_WRAPPERS = (".katex-display", ".katex", ".mwe-math-element", "mjx-container")
_ORDINAL = re.compile(r"st|nd|rd|th|e|er|re|ère|ème|eme|es|nde|o|a|os|as|º|ª", re.IGNORECASE)
_TEX_COMMANDS = {
    "mfrac": r"\frac{%s}{%s}",
    "mroot": r"{%s}^{1/%s}",
    "msup": "%s^%s",
    "mover": "%s^%s",
    "msub": "%s_%s",
    "munder": "%s_%s",
    "msubsup": "%s_%s^%s",
    "munderover": "%s_%s^%s",
}


def keep_structure(tree: Node) -> None:
    """Replace formulas, code and tables by their text, in that order, as each may hold the ones before it."""
    found: dict[str, list[Node]] = {}
    for element in select(tree.body, _EDITED):
        tag = element.tag
        found.setdefault("sup" if tag == "sub" else tag, []).append(element)
    if "script" in found:
        _script_formulas(tree, found["script"])
    for tag, step in {
        "math": _mathml,
        "img": _image,
        "pre": _code_block,
        "code": _code,
        "sup": _index,
        "time": _time,
        "label": _label,
        "table": _table,
    }.items():
        for element in reversed(found.get(tag, ())):  # The inner ones first.
            step(tree, element)


def tidied(text: str) -> str:
    """Give one line to a block, as trafilatura does, and turn the stand-ins back."""
    lines = (line.strip() for line in text.split("\n") if line)
    text = "\n".join(
        filter(None, (line if line.isprintable() and "  " not in line else _plain(line) for line in lines))
    )
    if _ESCAPE in text:
        text = text.replace(NOTHING, "").replace(_BLOCK_EDGE, "\n")
        text = "\n".join(filter(None, map(str.strip, text.split("\n"))))
        text = _with_white_space(text)
    return text


def _with_white_space(text: str) -> str:
    return text.replace(_SPACE, " ").replace(_TAB, "\t").replace(_NEWLINE, "\n")


def _plain(line: str) -> str:
    return " ".join(_CONTROLS.sub("", line).strip("\u200b").split())


def select(root: Node, selector: str) -> list[Node]:
    """To iterate over resiliparse's own list instead takes quadratic time: 100 s for 5,000 elements."""
    return list(root.query_selector_all(selector).values())


def link_share(element: Node) -> float:
    """Give the share of an element's text that is in links."""
    linked = "".join(link.text for link in select(element, "a[href]"))
    return len("".join(linked.split())) / (len("".join(element.text.split())) or 1)


def renamed(tree: Node, element: Node, tag: str) -> Node:
    new = tree.create_element(tag)
    for name in "class", "id", "style", "hidden", "role", "aria-hidden":
        if (value := element.getattr(name)) is not None:
            new.setattr(name, value)
    new.append(*element.child_nodes.values())
    _replace(element, new)
    return new


def remove(element: Node) -> None:
    """Detach an element. To free it would leave the lists that hold its descendants pointing at nothing."""
    if (parent := element.parent) is not None:
        parent.remove_child(element)


def _replace(element: Node, new: Node) -> None:
    if (parent := element.parent) is not None:
        parent.insert_before(new, element)
        parent.remove_child(element)


def _replace_by_text(tree: Node, element: Node, text: str) -> None:
    _replace(element, tree.create_text_node(text + NOTHING if len(text.strip()) < 3 else text))


def _replace_by_lines(tree: Node, element: Node, tag: str, lines: list[str]) -> None:
    block = tree.create_element(tag)
    block.append_child(tree.create_text_node(_BLOCK_EDGE + _NEWLINE.join(lines) + _BLOCK_EDGE))
    if element.matches(_HIDDEN):
        remove(element)
        return
    _replace(element, block)
    # Both extractors drop figures, and take a wrapper such as "code-toolbar" for a menu.
    wrapper = block
    for _ in range(5):
        if (wrapper := wrapper.parent_element) is None:
            break
        if wrapper.tag == "figure":
            wrapper = renamed(tree, wrapper, "div")
        if re.search("code|highlight|table", (wrapper.getattr("class") or "")[:100]) and wrapper.tag == "div":
            wrapper.delattr("class")


def _formula(tree: Node, element: Node, tex: str, is_block: bool) -> None:
    tex = " ".join(tex.split())
    if tex.startswith(r"{\displaystyle ") and tex.endswith("}"):  # Wikipedia wraps every formula so.
        tex = tex[len(r"{\displaystyle ") : -1].strip()
    if is_block and tex:
        _replace_by_text(tree, element, f" $${tex}$$ ")
    else:
        _replace_by_text(tree, element, tex and f"${tex}$")


def _script_formulas(tree: Node, scripts: list[Node]) -> None:
    formulas = [script for script in scripts if (script.getattr("type") or "").startswith(("math/tex", "math/ascii"))]
    for rendered in select(tree.body, _RENDERED_FORMULAS) if formulas else ():
        if rendered.query_selector("script") is None:
            remove(rendered)
    for script in formulas:
        tex = script.text.replace("% <![CDATA[", "").replace("%]]>", "")
        _formula(tree, script, tex, "display" in script.getattr("type"))


def _image(tree: Node, image: Node) -> None:
    if image.matches(".tex, .latex"):
        _formula(tree, image, (image.getattr("alt") or "").strip("$"), False)


def _mathml(tree: Node, math: Node) -> None:
    annotation = math.query_selector('annotation[encoding*="tex" i]:not([encoding^="text"])')
    tex = (annotation is not None and annotation.text.strip()) or math.getattr("alttext") or _as_tex(math)
    whole = wrapper = math
    for _ in range(3):  # A wrapper holds the formula a second time, as spans or as an image.
        if (wrapper := wrapper.parent_element) is None:
            break
        if wrapper.matches(", ".join(_FORMULA_WRAPPERS)):
            whole = wrapper
    _formula(tree, whole, tex, math.getattr("display") == "block")


def _as_tex(element: Node, depth: int = 0) -> str:
    tag = element.tag
    if tag.startswith("annotation"):
        return ""
    children = _children(element)
    if not children or depth > 30:
        return str(element.text.replace(NOTHING, "").strip().strip("\u2061\u2062\u2063"))  # Invisible operators.
    parts = [_as_tex(child, depth + 1) for child in children]
    command = _TEX_COMMANDS.get(tag, "")
    if command.count("%s") == len(parts):
        return command % tuple(parts if "{" in command else [parts[0], *map(_grouped, parts[1:])])
    match tag:
        case "msqrt":
            return rf"\sqrt{{{''.join(parts)}}}"
        case "mfenced":
            return f"{element.getattr('open', '(')}{','.join(parts)}{element.getattr('close', ')')}"
        case "mtr":
            return " & ".join(parts)
        case "mtable":
            return r"\begin{matrix}" + r" \\ ".join(parts) + r"\end{matrix}"
    return "".join(parts)


def _children(element: Node) -> list[Node]:
    return list(element.children.values())


def _grouped(text: str) -> str:
    return text if len(text) == 1 or text.lstrip("-−").isdigit() else f"{{{text}}}"


def _index(tree: Node, element: Node) -> None:
    """Write a power as x^2 and an index as x_i, a footnote's number as [1], and leave 1st and trade marks alone."""
    text = element.text.replace(NOTHING, "").strip()
    if not 0 < len(text) <= 30 or text[0] in "[*†‡®™©" or text == "TM":
        return
    before = "" if element.prev is None else (element.prev.text or "")[-20:].replace(NOTHING, "")
    is_raised = element.tag == "sup"
    if is_raised:
        if _ORDINAL.fullmatch(text) and re.search(r"(?:\d\.?|[IVX]{2}|\bN|\bn)$", before):
            return
        is_linked = element.query_selector("a") is not None or (
            element.parent is not None and element.parent.tag == "a"
        )
        # A base is a number, a bracket, or a symbol or unit of up to three letters.
        if is_linked or re.search(r"""(?:[^\W\d]{4}|[.,;:!?"”。])$""", before):
            if text[0].isdigit():
                _replace_by_text(tree, element, f"[{text}]")
            return
    if before.strip() or text.isdigit():
        space = " " if element.text[-1].isspace() else ""
        _replace_by_text(tree, element, ("^" if is_raised else "_") + _grouped(text) + space)


def _time(tree: Node, element: Node) -> None:
    """Both extractors drop every date, even from the middle of a sentence."""
    before, parent = element.prev, element.parent
    has_words_before = before is not None and bool(before.text.strip())
    if parent is not None and (parent.matches("td, dd") or (has_words_before and parent.matches("p, li"))):
        _replace_by_text(tree, element, element.text)


def _label(tree: Node, label: Node) -> None:
    """Both extractors drop labels, in which recipes have their ingredients."""
    if len(label.text.split()) > 1 and label.closest("form") is None:
        renamed(tree, label, "span")


def _code(tree: Node, code: Node) -> None:
    """A <code> with lines of its own is a block, though it is in no <pre>."""
    code.delattr("class")  # Such as "email", which an extractor takes for a button.
    has_breaks = code.first_element_child is not None and code.query_selector("br, pre, div") is not None
    if has_breaks or ("\n" in code.text.strip() and _is_alone(code)):
        _code_block(tree, code)


def _is_alone(element: Node) -> bool:
    return all(node is None or not node.text.strip() for node in (element.prev, element.next))


def _code_block(tree: Node, block: Node) -> None:
    if block.first_element_child is not None:
        for element in select(block, f"button, {_LINE_NUMBERS}"):
            remove(element)
        for element in select(block, "sup"):
            _index(tree, element)
        for element in reversed(select(block, "br, div, p, li, tr")):
            after = element.next
            is_ended = element.text.endswith("\n") or (after is not None and (after.text or "").startswith("\n"))
            if element.tag == "br" or not is_ended:
                element.append_child(tree.create_text_node("\n"))
    text = _with_white_space(block.text.replace(NOTHING, "").replace(_BLOCK_EDGE, "")).replace("\xa0", " ")
    text = "\n".join(line.rstrip() for line in text.split("\n")).strip("\n")
    text = re.sub("\n{4,}", "\n\n\n", text)
    text = text.replace("\t", _TAB).replace("  ", _SPACE * 2)
    if text:
        _replace_by_lines(tree, block, "pre", (_SPACE + text[1:] if text[0] == " " else text).split("\n"))
    else:
        remove(block)


def _table(tree: Node, table: Node) -> None:
    if table.query_selector(_LINE_NUMBERS) is not None and table.query_selector("pre, .blob-code, .code") is not None:
        _code_block(tree, table)
    elif rows := _data_rows(table):
        _data_table(tree, table, rows)
    else:
        _layout_table(tree, table)


def _data_rows(table: Node) -> list[list[Node]]:
    """Give the cells of a table of data, and none for a table that lays out the page or a menu."""
    if table.matches("[role=presentation], [role=none], .navbox-inner, #wp-calendar"):
        return []
    if table.query_selector("table, [data-layout], pre, h1, h2, h3, form, blockquote") is not None:
        return []
    rows = [_children(row) for row in select(table, "tr")]
    if max(map(len, rows), default=0) < 2:
        return []
    if table.query_selector("th") is not None:
        return rows
    has_long_cell = any(len(cell.text) > _LONGEST_CELL for row in rows for cell in row)
    return [] if len(rows) < 2 or has_long_cell or link_share(table) > 0.6 else rows


def _data_table(tree: Node, table: Node, rows: list[list[Node]]) -> None:
    for element in select(table, f"button, span:is({_HIDDEN})"):
        remove(element)
    for element in select(table, "br, p, div, li, dt, dd"):
        element.parent.insert_before(tree.create_text_node(" "), element)
        element.append_child(tree.create_text_node(" "))
    caption = table.query_selector("caption")
    lines = [] if caption is None else [" ".join(caption.text.split())]
    _replace_by_lines(tree, table, "p", [line for line in (*lines, *_row_lines(rows)) if line])


def _layout_table(tree: Node, table: Node) -> None:
    """Make blocks of a table that only lays out the page."""
    parts = [table]
    for part in parts:
        if part.tag not in ("td", "th", "caption"):
            parts += _children(part)
    for part in reversed(parts):
        new = renamed(tree, part, "div")
    new.setattr("data-layout", "")
    new.delattr("role")


def _row_lines(rows: list[list[Node]]) -> list[str]:
    """Give each row as a line, with an empty cell wherever another spans its place."""
    lines = []
    taken_until: dict[int, int] = {}
    for number, row in enumerate(rows):
        cells: list[str] = []
        for cell in row:
            while taken_until.get(len(cells), 0) > number:
                cells.append("")
            columns = _span(cell, "colspan", _MAX_COLUMN_SPAN) if len(row) > 1 else 1
            if (height := _span(cell, "rowspan", 1000)) > 1 and len(cells) < _MAX_COLUMN_SPAN:
                taken_until |= dict.fromkeys(range(len(cells), len(cells) + columns), number + height)
            cells += [" ".join(cell.text.split()), *[""] * (columns - 1)]
        if any(cells):
            lines.append(_CELL_SEPARATOR.join(cells).strip(" "))
    return lines


def _span(cell: Node, name: str, limit: int) -> int:
    value = (cell.getattr(name) or "").strip()[:6]
    return max(1, min(int(value), limit)) if value.isdecimal() else 1
