"""Handles on runs, sessions and turns. They work in any process that can reach the World."""
