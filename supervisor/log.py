"""Our own log, for debugging supervisor itself. It is off unless SUPERVISOR_LOG names a level."""

import sys
from typing import Any

_logger: Any = None


def configure(level: str | None) -> None:
    global _logger
    if level is None:
        _logger = None
        return
    import logging

    import structlog  # Costs more to import than a short run takes.

    _logger = structlog.wrap_logger(
        structlog.PrintLogger(sys.stderr),
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
    )


def log(level: str, event: str, **facts: object) -> None:
    if _logger is not None:
        getattr(_logger, level)(event, **facts)
