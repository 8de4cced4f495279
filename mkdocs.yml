site_name: odeformer
theme: readthedocs
strict: true
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
hooks: [docs/outside.py]
exclude_docs: |
  outside.py
  __pycache__/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
not_in_nav: experiments/*/README.md
nav:
  - README.md
  - Start: [tutorial.md, depth.md]
  - Tasks: [series.md, puzzles.md, images.md, language.md, looped.md, classification.md, translation.md, own_task.md]
  - For every task: [data.md, habits.md, devices.md, tuning.md, exporting.md]
  - The model: [transformer.md, solvers.md, gradients.md, rounds.md]
  - Pretrained models: [converting.md, folding.md]
  - Evidence: [results.md, performance.md, experiments/README.md, limits.md]
  - Look-up: [reference.md, api.md, architecture.md, citations.md]
