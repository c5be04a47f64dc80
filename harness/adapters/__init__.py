"""Other agent harnesses, made durable from outside.

Each is a module here, imported by name: see docs/adapters.md.
"""
