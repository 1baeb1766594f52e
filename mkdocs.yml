site_name: nnlib
site_description: A stateless, functional neural-network library for JAX
use_directory_urls: false  # so that the pages also open straight from the folder
strict: true
hooks: [docs/theme/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
extra_css: [theme/extra.css]
extra:
  generator: false

theme:
  name: material
  font: false  # system fonts: the site loads nothing from the network
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
      accent: teal
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
      accent: teal
      toggle: {icon: material/weather-sunny, name: Switch to light}

markdown_extensions:
  - attr_list
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

nav:
  - Home: index.md
  - Learn:
      - Guide: guide.md
      - Training with fit: fit.md
      - Notebooks: notebooks.md
      - Recipes: recipes.md
  - Coming from:
      - Flax NNX: from-flax.md
      - Equinox: from-equinox.md
      - PyTorch: from-pytorch.md
  - Topics:
      - Transforms: transforms.md
      - Layers: layers.md
      - Sequences: sequences.md
      - Adapters: adapters.md
      - Optimizer: optimizer.md
      - Devices and processes: distributed.md
      - Files: files.md
      - Pretrained models: models.md
      - ONNX export: onnx.md
  - Look up:
      - Reference: reference.md
      - Errors: errors.md
      - Performance: performance.md
      - Architecture: architecture.md
