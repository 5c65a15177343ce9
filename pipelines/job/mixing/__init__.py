"""The stages of `tokenmill mix`. docs/architecture.md says how they fit together."""
