"""Brings what an earlier release stored to today's form, as it is read. No file is rewritten.

No code outside this module knows of a release. Releases 0.1.0 to 0.3.0 wrote format 1.
"""
