"""Claiming runs, keeping their leases, and driving each until it rests."""
