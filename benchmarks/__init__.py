"""Tokenmill beside its peers, in one run. `make bench` runs these; docs/performance.md has the results."""
