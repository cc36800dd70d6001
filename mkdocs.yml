site_name: gradient-harness
site_dir: build/site
# So that the site opens from a folder too.
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: /tools/
hooks: [docs/tools/hooks.py]
extra_css: [site.css]
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            members: false
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list

nav:
  - Home: README.md
  - Tutorial: tutorial.md
  - How-to:
      - check.md
      - audit.md
      - compare.md
      - backends.md
      - sharded.md
      - tasks.md
      - ci.md
  - Explanation:
      - bound.md
      - variants.md
  - Reference:
      - api.md
      - commands.md
      - checks.md
      - allowances.md
      - ops.md
      - functions.md
      - jax.md
      - audit-coverage.md
      - suite.md
      - cases.md
      - failures.md
      - reports.md
      - devices.md
      - helpers.md
      - measurements.md
      - Findings:
          - findings.md
          - findings-jax.md
          - findings-mlx.md
          - findings-paddle.md
          - findings-tinygrad.md
          - findings-torch-compile.md
          - findings-libraries.md
      - interface.md
      - CHANGELOG.md
      - contributing.md
