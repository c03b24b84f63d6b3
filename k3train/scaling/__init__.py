"""Sweeps over small models, and the laws that are fitted to them. docs/scaling.md is the manual."""
