"""What the loss builds on its back ends: checks, autograd, registered operators and process groups."""
