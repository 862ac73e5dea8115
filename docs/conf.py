"""Sphinx's settings. Build the manual with ``python -m sphinx docs build/manual``."""

project = "platoon-ops"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
autodoc_default_options = {"members": True, "show-inheritance": False}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
html_theme = "nature"
html_show_copyright = False
