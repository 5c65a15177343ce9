"""What is learned from a corpus."""
