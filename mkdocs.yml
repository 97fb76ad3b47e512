site_name: swag_dist
site_description: Distributed SWA-Gaussian, for honest uncertainty from neural networks.
exclude_docs: "*.py"
use_directory_urls: false

theme:
  name: readthedocs
  highlightjs: false  # so that the pages load nothing from elsewhere

markdown_extensions:
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - Guides:
      - guides/first-model.md
      - guides/own-training.md
      - guides/your-data.md
      - guides/webdataset.md
      - guides/own-model.md
      - guides/trained-weights.md
      - guides/runs.md
      - guides/debugging.md
      - guides/predicting.md
      - guides/library.md
      - guides/pretrained.md
      - guides/language-models.md
      - guides/sweeps.md
      - guides/clusters.md
      - guides/doctor.md
      - guides/operations.md
      - guides/large-models.md
      - guides/serving.md
      - guides/next-steps.md
  - Reference:
      - reference/glossary.md
      - reference/commands.md
      - reference/configuration.md
      - reference/api.md
      - reference/datasets.md
      - reference/inputs.md
      - reference/tables.md
      - reference/holding-out.md
      - reference/predictions.md
      - reference/serving.md
      - reference/monitoring.md
      - reference/method.md
      - reference/corruptions.md
      - reference/memory.md
      - reference/doctor.md
      - reference/security.md
      - reference/formats.md
  - Explanation:
      - explanation/how-swag-works.md
      - explanation/chains.md
      - explanation/results.md
      - explanation/performance.md
      - explanation/architecture.md
