"""Typed settings that Hydra fills and that check themselves. Nothing here imports torch."""
