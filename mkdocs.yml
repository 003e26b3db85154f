# `make docs` builds the manual. The site loads nothing from another host.
site_name: celery-mongo-outbox
site_description: A transactional outbox for MongoDB, delivered through Celery
use_directory_urls: false
hooks: [docs/mkdocs_hooks.py]
exclude_docs: "*.py"
not_in_nav: source/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # as on GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]

validation:
  links: {absolute_links: warn, anchors: warn, unrecognized_links: warn}
