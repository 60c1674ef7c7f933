"""The sentence model behind search by meaning, as Triton serves it."""
