"""Chat messages: checking, converting, hashing and shortening them, and pairing calls with results.

A history is a list of OpenAI chat messages. Everything here works on messages alone.
"""
