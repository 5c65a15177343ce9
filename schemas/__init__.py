"""Typed settings and JSON documents. Nothing in this package does I/O."""
