"""The checks of `remory doctor`. Each makes a real request, and says what to change if it fails."""
