"""k3train beside its peers."""
