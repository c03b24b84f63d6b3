"""What a recipe will need of its machines, worked out without them."""
