"""The training loop that both methods share."""
