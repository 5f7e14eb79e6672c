"""Bounds with their assumptions, exact ridge moments, verdicts and slopes."""
