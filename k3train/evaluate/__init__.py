"""Uses a trained model: held-out scores, long-range retrieval and generation."""
