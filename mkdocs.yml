# The documentation site, which Zensical builds: `make site`.
site_name: InferenceFlow
site_description: Large batches of LLM requests, done by a deadline, on your own GPUs.
site_url: !ENV [SITE_URL, ""]
copyright: Licensed under Apache-2.0.

nav:
  - Overview: index.md
  - Quick start: quick-start.md
  - For customers:
      - The API: api.md
      - The console: console.md
      - Tables: tables.md
      - Single requests: single-requests.md
      - Images and PDFs: images-and-pdfs.md
      - Reranking: reranking.md
      - Webhooks: webhooks.md
      - Card payments: payments.md
  - For operators:
      - Installing: install.md
      - Deploying: deployment.md
      - Operating: operating.md
      - Models: models.md
      - Chargeback: chargeback.md
      - Monitoring: monitoring.md
      - Sign-in: sign-in.md
      - GPU workers: workers.md
      - Pools: pools.md
      - Existing servers: servers.md
      - Autoscaling: autoscaling.md
      - Renting GPUs: providers.md
      - Experiments: experiments.md
      - Reliability: reliability.md
  - Reference:
      - Commands: commands.md
      - Settings: settings.md
  - How it works:
      - Architecture: architecture.md
      - Scheduling: scheduling.md
      - Capacity: capacity.md
      - Performance: performance.md
      - Benchmarks: benchmarks.md
      - Contributing: contributing.md
  - Blog:
      - blog/index.md

theme:
  custom_dir: docs/.theme
  font: false # The site asks no other host for anything.
  favicon: assets/logo.svg
  logo: assets/logo.svg
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [assets/site.css]

plugins:
  - search
  - blog: { archive: false, categories: false, post_url_format: "{slug}" }

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

validation:
  invalid_links: true
  invalid_link_anchors: true
