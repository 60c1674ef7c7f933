"""Training a memory network against a frozen actor. docs/training.md explains the method."""
