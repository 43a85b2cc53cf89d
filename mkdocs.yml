site_name: nc-extension
site_description: Find out why a continual learner forgets, and what to change.
use_directory_urls: false
hooks:
  - manual/hooks.py

theme:
  name: material
  font: false  # or every page would load its fonts from another server
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight

extra_css:
  - site.css

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
      inline_syntax: []  # a dollar sign in a sentence belongs to a shell variable
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as on GitHub

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: |
  /examples/*
  /benchmarks/*
  /CITATION.cff.md

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Recipes:
      - All recipes: recipes/README.md
      - My Mammoth model: recipes/mammoth-model.md
      - My own loop: recipes/own-loop.md
      - PyCIL, PILOT and FACIL: recipes/toolboxes.md
      - Transformers: recipes/transformers.md
      - Saved features: recipes/saved-features.md
      - My own images: recipes/own-images.md
      - Pretrained baselines: recipes/pretrained-baselines.md
      - A table for my paper: recipes/paper-table.md
      - A SLURM cluster: recipes/slurm.md
      - Resuming: recipes/resuming.md
  - Reference:
      - Settings: settings.md
      - Flags and presets: flags.md
      - Metrics: metrics.md
      - The report: report.md
      - Sweeps: sweeps.md
      - Data: data.md
      - Files: formats.md
      - Using it from Python: api.md
      - API reference: api-reference.md
      - Measuring your own loop: own-loop.md
      - Running under Mammoth: mammoth.md
      - Mammoth's models: models.md
      - Integrations: integrations.md
  - Methods and results:
      - The paper's protocol: method.md
      - The paper's claims, tested: results.md
      - er_keep and the corrected head: er-keep.md
      - What er_keep gains: er-keep-results.md
      - er_keep and its rivals: rivals.md
      - Frozen backbones: frozen.md
      - Performance: performance.md
  - Development: development.md
  - Changelog: CHANGELOG.md
