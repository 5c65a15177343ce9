"""The curators, which measure and drop documents. `curators.py` lists them, and `pipelines/job/` applies them."""
