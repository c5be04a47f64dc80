"""Read models.

A run's holder feeds them from its stored log, beside its other work, and notes how far each has
got.
"""
