"""Typed settings and JSON documents. Nothing in this package does I/O."""

from schemas.errors import TokenmillError

__all__ = ["TokenmillError"]
