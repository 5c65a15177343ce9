"""From a web page's bytes to its main text."""
