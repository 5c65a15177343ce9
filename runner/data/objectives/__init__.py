"""The objectives: pure functions from documents and a key to documents with flags, and from those to a row."""

from runner.data.objectives.base import IGNORE, Geometry, Objective, Row, to_row
from runner.data.objectives.fim import FillInTheMiddle
from runner.data.objectives.prefix import PrefixLM
from runner.data.objectives.span import SpanCorruption
from schemas.train import ObjectiveName

__all__ = ["IGNORE", "OBJECTIVES", "Geometry", "Objective", "Row", "to_row"]

OBJECTIVES: dict[ObjectiveName, type[Objective]] = {
    "causal": Objective,
    "prefix": PrefixLM,
    "span": SpanCorruption,
    "fim": FillInTheMiddle,
}
