"""The `packs` architecture, which is not in the paper.

It chooses the spans of the history that the text context lacks, and writes several of their tokens
into each soft token. It reads the actor's embeddings, and never runs the actor.
"""
