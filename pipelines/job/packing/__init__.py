"""The stages of `pack` and `import`: encode, then commit."""
