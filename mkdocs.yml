# scripts/check builds this, after it has installed the copy of the source in build/site.
site_name: Stampflow
site_dir: build/manual
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another host.
  navigation_depth: 3
hooks: [scripts/manual.py]
markdown_extensions: [tables, pymdownx.superfences]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/site]
          options:
            allow_inspection: false
            extensions: [scripts/manual.py]
            docstring_section_style: list
            filters: ["!^_", "!^op$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - loading.md
      - auto.md
      - validation.md
      - tuning.md
      - networks.md
      - pytorch.md
      - explaining.md
      - reports.md
      - predicting.md
      - serving.md
      - export.md
      - clusters.md
      - launching.md
      - memory.md
      - gpu.md
      - moving.md
      - sklearn.md
      - mxnet.md
  - Reference:
      - trees.md
      - objectives.md
      - data.md
      - command-line.md
      - graph.md
      - ops.md
      - accumulators.md
      - same-model.md
      - security.md
      - file-format.md
  - API:
      - api.md
      - api-nets.md
      - api-graph.md
      - api-accumulators.md
      - api-integrations.md
  - Project:
      - benchmarks.md
      - architecture.md
      - development.md
      - CHANGELOG.md
