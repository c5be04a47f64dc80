"""One module a system. Each has `application(address, run_id, **options)`, an async context manager
that starts a worker and yields a `benchmarks.crashes.setups.Application`.
"""
