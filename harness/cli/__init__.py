"""The `durable-world` command."""
