site_name: lfzoo
site_description: A PyTorch model zoo for light-field semantic segmentation
use_directory_urls: false
exclude_docs: |
  /*.py
  __pycache__/
hooks: [docs/site_hooks.py]
watch: [README.md, MODEL_CARD.md, lfzoo]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - What a light field is: light_fields.md
  - Guides:
      - guide_segment.md
      - guide_finetune.md
      - guide_own_model.md
  - Manual:
      - reading.md
      - predict.md
      - disparity.md
      - weights.md
      - data.md
      - training.md
      - evaluation.md
      - export.md
      - speed.md
  - Models:
      - All models: models.md
      - MODEL_CARD.md
      - lf_prism.md
      - lf_ienet.md
      - cmnext.md
      - lfrsnet.md
  - api.md
  - Project:
      - citing.md
      - changelog.md
      - development.md
      - rebuilding.md
      - images/CREDITS.md
