"""Measures that need a model server: how an agent fares, and how well research answers."""
