site_name: anchorcore
site_description: Box and anchor math for object detection

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Quickstart: index.md
  - Tutorials:
      - Boxes: boxes.md
      - Anchors and IoU assignment: anchors.md
      - Assigners: assigners.md
      - Losses: losses.md
      - YOLO: yolo.md
      - Suppression: suppression.md
      - Rotated boxes: rotated.md
      - Dive into Deep Learning: d2l.md
  - Guides:
      - Integrations: integrations.md
      - Training a detector: training.md
      - Evaluation: evaluation.md
      - Deployment without torch: deployment.md
      - Choosing anchors: choosing-anchors.md
      - Coming from other libraries: migrating.md
  - Reference:
      - Conventions: conventions.md
      - Backends: backends.md
      - Label and anchor files: labels.md
      - Command line: cli.md
      - Speed: speed.md
      - Architecture: architecture.md
  - API:
      - anchorcore: api/core.md
      - anchors: api/anchors.md
      - assign: api/assign.md
      - coders: api/coders.md
      - losses: api/losses.md
      - integrations: api/integrations.md
      - yolo: api/yolo.md
      - rotated: api/rotated.md
      - tiles: api/tiles.md
      - metrics: api/metrics.md
      - files: api/files.md
      - plot: api/plot.md
      - d2l: api/d2l.md
      - formulas: api/formulas.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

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
          paths: [., backends]
          options:
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            filters: ["!^_"]
            heading_level: 1
            members_order: source
            preload_modules: [anchorcore_backends]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
