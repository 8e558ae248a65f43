"""Loading configs and overriding their values."""
