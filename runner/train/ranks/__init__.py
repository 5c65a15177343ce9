"""Several ranks: how they are started, how they communicate, and how they stop together."""
