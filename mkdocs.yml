# Read by Zensical.
site_name: paddle_ext
site_dir: build/site

theme:
  font: false
  features: [content.code.copy, navigation.sections]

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
          options:
            force_inspection: true # Decorators and inheritance give most layers their signatures.
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            heading_level: 2

nav:
  - index.md
  - Using it: [installing.md, switching.md, examples.md, cuda.md, distributed.md, exporting.md]
  - Operators: [embedding_bag.md, row_conv.md, sparse_conv.md, batch_norm.md, kl_div.md]
  - What to expect: [determinism.md, limits.md, performance.md]
  - API reference: [api/paddle_ext.md, api/nn.md, api/sparse.md]
  - Changing it: [architecture.md, adding_an_op.md]
