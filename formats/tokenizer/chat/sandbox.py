"""Compile a chat template, which is a user's code, in Jinja's sandbox."""

import datetime
import json
from typing import Any, NoReturn

from schemas.errors import TokenizerError

TEMPLATE_DATE = datetime.datetime(2025, 1, 1)


def compile_template(source: str) -> Any:
    """Compile a template, with the helpers that templates written for `transformers` expect."""
    import jinja2
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, *, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    extensions: list[Any] = [Generation, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=TEMPLATE_DATE.strftime)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise TokenizerError(
            f"The chat template is not valid Jinja at line {error.lineno}: {error.message} Mend it."
        ) from None
    except (RecursionError, SyntaxError, MemoryError):  # The last two are Python's, on the code that Jinja makes.
        raise TokenizerError("The chat template nests too deeply to be compiled. Simplify it.") from None
