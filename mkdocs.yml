site_name: urnmix
site_description: Bayesian clustering of count and binary data
use_directory_urls: false # so that the pages open from disk

theme:
  name: material
  font: false # the site works offline
  palette:
    primary: blue grey
  features: [navigation.sections, navigation.footer, content.code.copy]

nav:
  - Overview: index.md
  - Tutorials:
      - Themes in documents: tutorial-documents.md
      - Classes in a survey: tutorial-surveys.md
      - Changing a model in PyMC: tutorial-pymc.md
  - Guides:
      - input.md
      - models.md
      - fitting.md
      - choosing-k.md
      - diagnostics.md
      - reading-clusters.md
      - report.md
      - groups.md
      - surveys.md
      - pymc.md
      - saving.md
      - large-data.md
      - from-other-packages.md
  - Reference:
      - capabilities.md
      - command-line.md
      - Python API:
          - Overview: api/index.md
          - api/data.md
          - api/models.md
          - api/fitting.md
          - api/choosing.md
          - api/checking.md
          - api/reading.md
          - api/results.md
      - glossary.md
      - references.md
      - benchmarks.md
      - architecture.md

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/package]
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: [dataclasses, docs/docstrings.py] # in this order
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
