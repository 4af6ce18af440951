"""Follow launches, learn from them, and detect drift."""
