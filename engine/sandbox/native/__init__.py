"""Sandboxes made of Linux namespaces and an overlay, with no daemon.

The engine starts one small `launcher` process, which forks once for each job: `jobs` boots a sandbox, starts a
command in one, or moves files. Those modules, `linux` and `trees` import only the standard library.
"""
