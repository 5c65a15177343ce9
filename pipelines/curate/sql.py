"""`curate --select`: keep the documents that meet a condition in SQL. `query` and `view` share its functions."""

import contextlib
import json
import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import TYPE_CHECKING, Annotated, Any

from pipelines.curate.curator import Context, Curator, Plan
from schemas.errors import SettingsError, require_extra
from schemas.settings import Config, about

if TYPE_CHECKING:
    from pipelines.curate.batch import Batch


_QUOTED = r""""[^"]*"|'[^']*'|--.*"""  # Or a comment, which may have a stray quote.
_CLOCKS = ("age", "ago", "current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")


class Select(Curator):
    class Flags(Config, frozen=True, kw_only=True):
        select: Annotated[
            tuple[str, ...], about("Keep the documents that meet this condition in SQL. Repeatable.")
        ] = ()

    commands = ("curate",)
    reasons = ("select",)
    is_private = True

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        super().__init__(settings)
        self._connection = connect()

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        from formats.dataset.columns import document_schema

        assert context.dataset
        schema = document_schema(context.dataset.manifest)
        conditions = [with_quoted_names(condition, schema.names) for condition in flags.select]
        names = names_in(" ".join(conditions), schema.names) or ["tokens"]
        with connect() as connection, explained("--select", schema.names):
            for condition in conditions:
                check_condition(connection, "--select", condition, schema.empty_table().select(names))
        options = {"conditions": conditions, "names": names}
        return Plan({"select": list(flags.select)}, options, reads_text=False, reads_columns=True)

    def apply(self, batch: "Batch") -> None:
        import pyarrow as pa

        left, names = batch.left, self.settings["names"]
        rows = pa.table({name: batch.column(name) for name in names}).take(left)
        with self._connection.cursor() as cursor, explained("--select", names):
            is_met = meeting(cursor, self.settings["conditions"], rows)
        batch.counts["select"] += int((~is_met).sum())
        batch.drop(left[~is_met], "select")

    @classmethod
    def review(cls, settings: Mapping[str, Any], counts: Counter[str]) -> list[str]:
        return [] if counts["select"] else ["--select dropped nothing: every document meets it."]


def names_in(sql: str, names: Iterable[str]) -> list[str]:
    """List the columns that some SQL may read."""
    spelled = {name: re.escape(name.lower().replace('"', '""')) for name in names}
    return [name for name, pattern in spelled.items() if re.search(rf"(?<!\w){pattern}(?!\w)", sql.lower())]


def meeting(connection: Any, conditions: Sequence[str], rows: Any) -> Any:
    """Tell, for each row of an Arrow table, whether all conditions are true, and not false or null."""
    import duckdb

    all_of = reduce(operator.and_, map(duckdb.SQLExpression, conditions))
    answers = connection.from_arrow(rows).set_alias("documents").select(all_of).to_arrow_table()[0]
    return answers.fill_null(False).to_numpy()


def check_condition(connection: Any, subject: str, condition: str, no_rows: Any) -> None:
    """Refuse what is not true or false of each document alone, and the same each time. A task sees only some rows."""
    import duckdb

    expression = duckdb.SQLExpression(condition)
    [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [f"SELECT {expression}"]).fetchall()
    nodes = list(_nodes(json.loads(tree)))
    used = {
        name.lower() for node in nodes for name in [node.get("function_name", ""), *node.get("column_names", [])[-1:]]
    }
    used -= {name.lower() for name in no_rows.column_names}
    if used & refused_functions() or any(node.get("class") in ("SUBQUERY", "WINDOW", "STAR") for node in nodes):
        raise SettingsError(
            f"{subject} must depend on a document's own columns alone: no subquery, window, aggregate, clock or random "
            "number. Find such a value with `tokenmill query` and write it into the condition, or use --sample."
        )
    found = connection.from_arrow(no_rows).set_alias("documents").select(expression).types[0]
    if str(found) != "BOOLEAN":
        raise SettingsError(f"{subject} gives a {found}, not true or false. Write a condition, as in 'score >= 3'.")


@cache
def refused_functions() -> set[str]:
    """List the functions that do not depend on one row alone. That some forms of `+` read the time zone is no cause."""
    functions = """SELECT function_name FROM duckdb_functions() GROUP BY 1
        HAVING bool_or(function_type = 'aggregate' OR stability = 'VOLATILE') OR bool_and(stability != 'CONSISTENT')"""
    with connect() as connection:
        return {name for (name,) in connection.execute(functions).fetchall()} | {*_CLOCKS, "unnest"}


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(child)


def connect(spill_folder: str = "", **settings: Any) -> Any:
    """Open a database in memory that can reach no file, network or Python variable, and loads no extension."""
    require_extra("curate", "SQL", "duckdb", "pyarrow")
    import duckdb

    switched_off = ("autoinstall_known_extensions", "autoload_known_extensions", "python_enable_replacements")
    connection = duckdb.connect(config=dict.fromkeys(switched_off, False) | settings | {"temp_directory": spill_folder})
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")
    return connection


def with_quoted_names(sql: str, names: Iterable[str]) -> str:
    """Quote the columns that are named like `meta.lang`, which SQL would take for a key of `meta`."""
    dotted = [re.escape(name) for name in sorted(names, key=len, reverse=True) if re.fullmatch(r"\w+(\.\w+)+", name)]
    if not dotted:
        return sql
    return re.sub(rf"{_QUOTED}|\b({'|'.join(dotted)})\b", lambda match: f'"{match[1]}"' if match[1] else match[0], sql)


@contextlib.contextmanager
def explained(subject: str, names: Sequence[str]) -> Iterator[None]:
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        message = re.sub(r"\n\tCandidate functions:(\n\t.*)*", "", str(error)).strip()
        hint = f"\nThe columns are: {', '.join(names)}." if isinstance(error, duckdb.BinderException) else ""
        if isinstance(error, duckdb.PermissionException):
            hint = "\nIt can read only the dataset's tables. To save a result, redirect the output of --json."
        raise SettingsError(f"{subject} failed: {message}{hint}") from None
