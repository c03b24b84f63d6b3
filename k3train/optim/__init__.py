"""The update: Muon and AdamW, then QK-Clip and Quantile Balancing."""
