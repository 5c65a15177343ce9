"""Keep Beam from printing, and from setting up the caller's logging.

Beam calls `logging.basicConfig`, which does nothing while the root logger has a handler, and it logs the traceback of
each error that it also raises. Handlers that the caller has set up hear Beam as they hear any library.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator


class _StandIn(logging.Handler):
    def __init__(self, on_beam_warning: Callable[[str], None] | None) -> None:
        super().__init__(logging.WARNING)
        self._on_beam_warning = on_beam_warning

    def emit(self, record: logging.LogRecord) -> None:
        if "apache_beam" in record.pathname:  # Beam also logs to the root logger, so the name does not tell.
            if self._on_beam_warning:
                self._on_beam_warning(record.getMessage())
        elif logging.lastResort and self._takes_the_place_of_none(record):
            logging.lastResort.handle(record)

    def _takes_the_place_of_none(self, record: logging.LogRecord) -> bool:
        """Tell whether the record has no handler but stand-ins, of which this is the first."""
        handlers: list[logging.Handler] = []
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            handlers += logger.handlers
            logger = logger.parent
        return handlers[:1] == [self] and all(isinstance(handler, _StandIn) for handler in handlers)


@contextlib.contextmanager
def contained(on_beam_warning: Callable[[str], None] | None) -> Iterator[None]:
    """Send Beam's warnings to a function, or nowhere. Other loggers behave as they do outside the block."""
    handler = _StandIn(on_beam_warning)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
