"""`wigseg serve`: the HTTP API and the web page. See docs/serving.md.

Importing this package, `access` or `limits` needs neither torch nor the `serve` extra.
"""
