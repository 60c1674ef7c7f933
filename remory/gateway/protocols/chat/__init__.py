"""OpenAI's chat completions, into which the other protocols can be translated."""
