# `make site` gathers the pages in build/manual first.
site_name: gptbert
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
exclude_docs: __pycache__/
not_in_nav: |
  /experiments/
  /README.zh.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
extra_css: [docs/site.css]
plugins: [search]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
nav:
  - Overview: README.md
  - Tutorials:
      - Fine-tuning: docs/tutorial_finetuning.md
      - An ablation: docs/tutorial_ablation.md
  - How-to guides:
      - Pretraining: docs/pretraining.md
      - Data: docs/data.md
      - Fine-tuning: docs/finetuning.md
      - Using a model: docs/models.md
      - Converting: docs/converting.md
      - Prompting: docs/prompting.md
      - Sweeps: docs/ablations.md
      - Extending: docs/extending.md
      - Baselines: docs/baselines.md
      - Devices: docs/devices.md
      - Cloud TPU VMs: docs/tpu_vms.md
      - Coming from transformers: docs/from_transformers.md
  - Results:
      - Results: docs/results.md
      - Performance: docs/performance.md
  - Reference:
      - Names and limits: docs/reference.md
      - Parameters and batches: docs/parameters.md
      - Architecture: docs/architecture.md
      - API reference: docs/api.md
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md
