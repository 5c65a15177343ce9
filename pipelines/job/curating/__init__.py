"""The stages that curate a dataset: open, scan, three that deduplicate, rewrite and commit."""
