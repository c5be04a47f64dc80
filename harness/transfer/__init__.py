"""Moving runs between Worlds, directly or through an archive, with nothing but the World contract.

A run is first staged under a definition name that no worker claims. Then its source is retired
under another such name, and only then is the copy delivered. So at any instant it is live in one
place at most, and whole in one at least.
"""
