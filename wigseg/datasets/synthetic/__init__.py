"""Synthetic scenes with exact masks, and simulated mask errors."""
