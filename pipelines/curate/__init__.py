"""What decides that a record or a document goes. The stages that apply it are in `pipelines/job/curating/`."""
