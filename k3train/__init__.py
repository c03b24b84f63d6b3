"""Pre-train Kimi K3-architecture models."""
