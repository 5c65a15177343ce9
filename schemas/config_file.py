"""Parse a YAML file of settings, and leave each value as text for its field's type to decide on."""

from typing import Any

from schemas.errors import SettingsError


def read_entries(document: bytes, source: str) -> list[tuple[str, Any, int]]:
    """Give each top-level key with its value, as text or a list of texts, and its line."""
    import yaml

    def plain(node: Any, depth: int = 0) -> str | list[Any] | None:
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value in ("", "~", "null", "Null", "NULL") else str(node.value)
        if isinstance(node, yaml.SequenceNode) and depth == 0:
            return [plain(item, 1) for item in node.value]
        raise SettingsError(
            f"{source}, line {node.start_mark.line + 1}: settings do not nest. Write each as `key: "
            "value` at the margin."
        )

    try:
        root = yaml.compose(document, Loader=yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{source} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(part for part in (error.context, error.problem) if part)
        raise SettingsError(f"{source}, line {line}: not valid YAML: {problem}. Mend that line.") from None
    except RecursionError:
        raise SettingsError(f"{source} nests too deeply. Write each setting as `key: value`.") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise SettingsError(f"{source} does not hold `key: value` lines. Write one setting a line, as in `seed: 1`.")
    return [(str(plain(key, 1)), plain(value), key.start_mark.line + 1) for key, value in root.value]
