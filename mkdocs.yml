site_name: durable-world
site_description: Agents and workflows for async Python that survive a crash.

exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Build agents:
      - agents.md
      - models.md
      - providers.md
      - sessions.md
      - files.md
      - context.md
      - memory.md
      - approvals.md
      - composition.md
      - codemode.md
      - mcp.md
      - front-ends.md
      - forks.md
      - workspaces.md
      - merging.md
      - adapters.md
      - frameworks.md
      - langgraph.md
      - langgraph-storage.md
      - writing-an-adapter.md
  - Build workflows:
      - workflows.md
      - webhooks.md
      - transactions.md
      - entities.md
      - schedules.md
  - Serve many tenants:
      - tenants.md
      - limits.md
      - costs.md
  - Test and operate:
      - testing.md
      - workers.md
      - sync.md
      - console.md
      - serving.md
      - retention.md
      - moving.md
      - upgrading.md
  - Backends:
      - backends.md
      - local.md
      - postgres.md
      - mongodb.md
      - redis.md
      - turso.md
      - world.md
      - writing-a-backend.md
  - Concepts:
      - guarantees.md
      - comparison.md
      - tested.md
      - architecture.md
      - performance.md
      - sizing.md
      - glossary.md
  - Reference:
      - cli.md
      - errors.md
      - format.md
      - Python API:
          - harness: reference/harness.md
          - harness.models: reference/models.md
          - harness.workspace: reference/workspace.md
          - harness.drivers: reference/drivers.md
          - harness.testing: reference/testing.md
          - harness.web: reference/web.md
          - Adapters and telemetry: reference/adapters.md
          - world: reference/world.md
          - backends: reference/backends.md
          - conformance: reference/conformance.md

# `mkdocs build --strict` fails on a warning.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true
      toc_depth: 3

hooks:
  - docs/reference/public_names.py

plugins:
  - search
  - autorefs:
      resolve_closest: true
      link_titles: false
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            # The built-in extension comes first, so that ours sees the constructors that it adds.
            extensions:
              - dataclasses
              - docs/reference/public_names.py
            filters: public
            members_order: [__all__, source]
            heading_level: 1
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_submodules: true
            show_symbol_type_heading: true
            signature_crossrefs: true
