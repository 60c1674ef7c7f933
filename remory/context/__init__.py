"""What the agent gets back: choosing what fits a budget, and writing it for a model."""
