"""Sweeps over small models, with a forecast that is checked. docs/scaling.md is the manual."""
