"""A job is a list of stages. Here is all that holds for any stage: plans, receipts and resuming."""
