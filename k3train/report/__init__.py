"""Plots, and the HTML pages of a run and of a sweep."""
