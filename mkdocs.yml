site_name: vstore
site_description: Train on weather and climate archives in place
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to build a store:
      - NetCDF archives: archives.md
      - Other formats, and forecasts: formats.md
      - Buckets and web servers: remote.md
      - RADKLIM: radklim.md
      - Operating a store: operating.md
      - Exports: exports.md
  - How to train and forecast:
      - Recipes: training.md
      - Choosing samples: choosing.md
      - Loading: loading.md
      - Choosing a cache: caching.md
      - Writing forecasts: forecasting.md
      - Windows, points and statistics: windows.md
      - WeatherGenerator: weathergen.md
  - Explanation:
      - Concepts: concepts.md
      - Periods and sums: periods.md
      - Performance: performance.md
      - Architecture: architecture.md
  - Reference:
      - What vstore reads: sources.md
      - Commands and options: reference.md
      - Streams and samples: streams.md
      - Configs of samples: configs.md
      - Python:
          - Stores: api/stores.md
          - Readers: api/readers.md
          - Samples: api/samples.md
          - Loaders: api/loaders.md
          - Errors: api/errors.md
      - Store format: format.md
      - Limits: limits.md
      - Changelog: changelog.md
