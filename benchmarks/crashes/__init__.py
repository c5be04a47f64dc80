"""The same crashes on durable-world, DBOS, LangGraph and Temporal. See docs/comparison.md.

Each module of `systems` writes one workflow in its system's idiom: reserve, wait for an approval,
refund, and then mail and restock in parallel. `trial` runs it through one case of `cases`, and
`counting` says what happened, from a file that no system reads.
"""
