"""What is asked of a trained model or its run: its loss, a sample, what it saw, and how it compares."""
