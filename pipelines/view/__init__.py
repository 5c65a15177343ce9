"""`tokenmill view`: the web server, its pages and their templates. `pipelines.tools.browse` has what they show."""
