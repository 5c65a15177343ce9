"""`tokenmill train-scorer`: from examples to a scorer's file and a report."""
