"""Bytes to records: finding the inputs, and a module for each file format."""
