"""Figures and pages, from runs alone."""
