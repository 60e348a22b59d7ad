site_name: gradtx
theme: readthedocs
strict: true
validation: { omitted_files: warn, anchors: warn }
exclude_docs: "*.py"
nav:
  - index.md
  - Guides:
      - choosing.md
      - optimizers.md
      - composing.md
      - hyperparameters.md
      - meta.md
      - numerics.md
      - sharding.md
      - sparse.md
      - state.md
      - checkpoints.md
      - frameworks.md
      - dialects.md
      - rules.md
      - performance.md
  - Moving over: [from-optax.md, from-torch.md]
  - API: [api/gradtx.md, api/meta.md, api/dialects.md, api/helpers.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            extensions: [docs/fence_examples.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
