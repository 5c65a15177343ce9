"""What `tokenmill check` expects of the curators: their drops in the whole corpus, and a few pages as examples."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from formats.tokenizer import Tokenizer
from pipelines.curate.batch import Batch, Verdicts
from pipelines.curate.curator import Curator
from pipelines.curate.curators import in_order_of_reasons
from pipelines.curate.fields import columns_at
from pipelines.curate.text_batch import TextCuration
from pipelines.encode.sample import Sample, quick_place
from pipelines.read.records import Page, ParserWrapper, RecordBatch, RecordParser, WithFields
from schemas.results import PageExample

_SHOWN_PAGES, _SHOWN_CHARACTERS = 3, 400
_BODY = re.compile(rb"<body\b", re.IGNORECASE)


class Forecast(NamedTuple):
    """The records that go, by reason, and the shares of the documents and of their tokens that the curators leave.

    `texts` and `reasons` have, by the number of a pick, what the curators on texts made of it and why it goes.
    """

    dropped_by: dict[str, int]
    documents_left: float
    tokens_left: float
    texts: dict[int, Any]
    reasons: dict[int, str]


def forecast(
    sample: Sample, curation: TextCuration, tokenizer: Tokenizer, curators: Sequence[Curator], counts: Counter[str]
) -> Forecast:
    """Run the curators on texts and the other `curators` on a sample's picks. They add to the `counts`."""

    def all_picks() -> RecordBatch:
        return RecordBatch(values=[pick.value for pick in sample.picks], lines=list(range(len(sample.picks))))

    dropped_by = defaultdict(float, sample.dropped_by)
    documents_left = tokens_left = 1.0
    texts, reasons = dict[int, Any](), dict[int, str]()
    if (curators or curation.curators) and sample.picks:
        weights, unedited, batch = np.array([pick.weight for pick in sample.picks]), all_picks(), all_picks()
        tokens_before = curation.encoder.encode(unedited).lengths @ weights[unedited.lines]
        reasons = {drop.line: drop.reason for drop in curation.apply(batch, counts)}
        texts = dict(zip(batch.lines, batch.values, strict=True))
        documents = curation.encoder.encode(batch)
        judged = Batch.of(documents, tokenizer, columns_at(batch, batch.lines))
        for curator in curators if len(documents) else ():
            curator.apply(judged)
        counts.update(judged.counts)
        going, names, _ = Verdicts.joined(judged.verdicts)
        reasons |= {batch.lines[row["document"]]: names[row["reason"]] for row in going}
        for number, reason in reasons.items():
            dropped_by[reason] += weights[number]
        if unedited.lines:
            documents_left = 1 - weights[list(reasons)].sum() / weights[unedited.lines].sum()
            tokens_left = (weights[batch.lines] * documents.lengths)[judged.left].sum() / tokens_before
    rounded = {reason: max(round(count), 1) for reason, count in dropped_by.items()}
    return Forecast(in_order_of_reasons(rounded), max(float(documents_left), 0), float(tokens_left), texts, reasons)


class PageLog(ParserWrapper):
    """Notes the URL and the start of each page by its text, and the `seconds` that so many `characters` took."""

    def __init__(self, inner: RecordParser) -> None:
        super().__init__(inner)
        self._pages: dict[str, tuple[Any, str]] = {}
        self.seconds, self.characters = 0.0, 0

    def parse_page(self, page: Page) -> Any:
        started = time.thread_time()
        parsed = self.inner.parse_page(page)
        text = parsed.value if isinstance(parsed, WithFields) else parsed
        if isinstance(text, str) and page.html:
            if self._pages:  # The first one waits for the libraries to load.
                self.seconds += time.thread_time() - started
                self.characters += len(text)
            body = match.start() if (match := _BODY.search(page.html)) else 0
            start = page.html[body : body + 20 * _SHOWN_CHARACTERS].decode("utf-8", "replace")
            self._pages[text] = page.fields.get("url"), start
        return parsed

    def examples(self, sample: Sample, expected: Forecast, mask: Callable[[list[str]], list[str]]) -> list[PageExample]:
        """Show pages from all over the sample. One of them would be dropped, if any would."""
        pages = [number for number, pick in enumerate(sample.picks) if self._pages and pick.value in self._pages]
        kept, dropped = ([n for n in pages if (n in expected.reasons) == goes] for goes in (False, True))
        shown = _spread(kept, _SHOWN_PAGES - bool(dropped))
        examples = []
        for number in shown + _spread(dropped, _SHOWN_PAGES - len(shown)):
            pick = sample.picks[number]
            url, html = self._pages[pick.value]
            strings = [url if isinstance(url, str) else "", html, expected.texts.get(number, pick.value)]
            url, html, text = mask(strings)
            examples.append(
                PageExample(
                    place=quick_place(pick.piece, pick.line),
                    url=url or None,
                    before=_start_of(" ".join(html.split())),
                    after=_start_of(text),
                    reason=expected.reasons.get(number),
                )
            )
        return examples


def _spread(numbers: list[int], count: int) -> list[int]:
    return list(dict.fromkeys(numbers[len(numbers) * part // count] for part in range(count) if numbers))


def _start_of(text: str) -> str:
    return text[:_SHOWN_CHARACTERS] + " ..." * (len(text) > _SHOWN_CHARACTERS)
