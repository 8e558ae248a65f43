"""Shared matplotlib helpers for figures."""
