"""Several ranks: how they are started, what they say to each other, and how they stop together."""
