"""`tokenmill build`: read a recipe, make what is not up to date, and run its trials."""
