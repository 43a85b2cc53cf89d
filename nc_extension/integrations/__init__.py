"""Measures runs in other toolboxes, by means of `attach`. See docs/integrations.md.

No toolbox is imported until its own module here is used, and none of its files is edited.
"""
