"""What is asked of a trained model or its run: its loss, a sample, and a step's rows."""
