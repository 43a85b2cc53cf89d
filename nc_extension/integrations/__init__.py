"""The monitor in other toolboxes, each on top of `attach`. docs/integrations.md describes them.

No toolbox is imported until its own module here is used, and none of its files is edited.
"""
