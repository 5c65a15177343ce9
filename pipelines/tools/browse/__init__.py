"""What `tokenmill view` shows, as data: pages of records, histograms, the effect of a threshold, and marked text."""
