"""The effect journal, and the deterministic replay of workflows on top of it."""
