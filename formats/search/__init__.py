"""Find a text in a dataset's tokens, however it was split into them."""

from formats.search.pattern import Pattern, pattern_for
from formats.search.shards import Searcher, ShardMatches, scan

__all__ = ["Pattern", "Searcher", "ShardMatches", "pattern_for", "scan"]
