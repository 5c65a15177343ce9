"""Compile a chat template, which is a user's code, in Jinja's sandbox."""

import datetime
import json
from typing import Any, NoReturn

from schemas.errors import TokenizerError

TEMPLATE_DATE = datetime.datetime(2025, 1, 1)
# The variables that are written where a `{% generation %}` block starts and ends.
BLOCK_START, BLOCK_END = "generation block start", "generation block end"

_DICT_ATTRIBUTES = frozenset(dir(dict))


class CompiledTemplate:
    """A template with the helpers that those written for `transformers` expect."""

    def __init__(self, source: str) -> None:
        import jinja2

        environment = _environment()
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TokenizerError(
                f"The chat template is not valid Jinja at line {error.lineno}: {error.message} Mend it."
            ) from None
        except (RecursionError, SyntaxError, MemoryError):  # The last two are Python's, on the code that Jinja makes.
            raise TokenizerError("The chat template nests too deeply to be compiled. Simplify it.") from None
        self._template.globals = dict(self._template.globals)  # Each rendering copies them, and a ChainMap is slow.
        self.has_generation_tags: bool = environment.has_generation_tags

    def render(self, variables: dict[str, Any]) -> str:
        return str(self._template.render(variables))


def _environment() -> Any:
    import jinja2
    from jinja2 import nodes
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Sandbox(ImmutableSandboxedEnvironment):
        has_generation_tags = False

        def getattr(self, obj: Any, attribute: str) -> Any:
            """Read `message.role` without first raising an AttributeError, which took a third of a rendering."""
            if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            return super().getattr(obj, attribute)

    class Generation(Extension):
        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            parser.environment.has_generation_tags = True
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            # A `set` inside a block ends with it, as in `transformers`.
            return nodes.Scope([written(BLOCK_START), *body, written(BLOCK_END)]).set_lineno(line)

    def written(variable: str) -> Any:
        return nodes.Output([nodes.Getitem(nodes.ContextReference(), nodes.Const(variable), "load")])

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    extensions: list[Any] = [Generation, "jinja2.ext.loopcontrols"]
    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=TEMPLATE_DATE.strftime)
    environment.globals.update({BLOCK_START: "", BLOCK_END: ""})
    return environment
