"""The measures of the rules in `schemas/rules.py`, in compiled loops."""
