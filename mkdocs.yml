site_name: nc_onnx
site_description: Post-training quantization of ONNX models, with a verdict on the result
site_dir: build/site
strict: true
use_directory_urls: false  # Links then work without a server too.

theme:
  name: readthedocs
  highlightjs: false  # The site then loads nothing from other hosts.
  navigation_depth: 2

extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
  - toc: {permalink: true}

# It adds the home page, the changelog, the flags and the pages of the API.
hooks: [tools/site_pages.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warnings: false}
            extensions: [griffe_sphinx]  # for the comments that describe fields
            filters: ["!^_"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - installing.md
      - tutorial.md
      - troubleshooting.md
  - Guides:
      - quantizing.md
      - accuracy.md
      - data.md
      - models.md
      - applications.md
      - language-models.md
      - targets.md
      - tuning.md
      - frameworks.md
      - extending.md
      - migration.md
  - Reference:
      - algorithms.md
      - cli.md
      - flags.md
      - API:
          - api.md
          - nc_onnx: api/nc_onnx.md
          - Configs: api/configs.md
          - tuning: api/tuning.md
          - plugin: api/plugin.md
          - testing: api/testing.md
          - utility: api/utility.md
      - formats.md
      - benchmarks.md
      - changelog.md
  - Contributing:
      - contributing.md
