"""Agents: tools, the fold of a session, and the loop that resumes from it."""
