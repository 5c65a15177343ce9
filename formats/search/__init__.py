"""Find a text in a dataset's tokens, however it was split into them."""

from formats.search.pattern import Pattern, pattern_for
from formats.search.shards import ShardMatches, scan

__all__ = ["Pattern", "ShardMatches", "pattern_for", "scan"]
