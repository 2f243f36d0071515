"""Sandboxes made of Linux namespaces and an overlay, with no daemon.

The engine starts one small `launcher` process, whose children do the `jobs`: boot a sandbox, start a command in one,
or move files. Those modules, `linux` and `trees` import only the standard library.
"""
