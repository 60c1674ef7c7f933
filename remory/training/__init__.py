"""Reserved for training memory networks."""
