"""The objectives: pure functions from documents and their seeds to documents with flags, and from those to rows."""

from runner.data.objectives.base import IGNORE, Geometry, Objective, Row, Seeds, to_rows
from runner.data.objectives.fim import FillInTheMiddle
from runner.data.objectives.prefix import PrefixLM
from runner.data.objectives.span import SpanCorruption
from schemas.train import ObjectiveName

__all__ = ["IGNORE", "OBJECTIVES", "Geometry", "Objective", "Row", "Seeds", "to_rows"]

OBJECTIVES: dict[ObjectiveName, type[Objective]] = {
    "causal": Objective,
    "prefix": PrefixLM,
    "span": SpanCorruption,
    "fim": FillInTheMiddle,
}
