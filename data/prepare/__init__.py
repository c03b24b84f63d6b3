"""Preparation: raw documents in, a token store out."""
