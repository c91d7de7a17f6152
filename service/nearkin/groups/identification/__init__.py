"""Identification: which enrolled identity a query shows."""
