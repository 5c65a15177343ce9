"""What looks at a corpus or after a dataset without running a job."""
