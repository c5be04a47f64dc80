"""Agents and workflows on a World."""
