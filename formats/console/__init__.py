"""What both commands need to read flags and print safely. Nothing else in `formats` prints."""
