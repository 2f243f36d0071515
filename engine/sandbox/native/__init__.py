"""Sandboxes made of Linux namespaces and an overlay, with no daemon.

The engine starts one small `launcher` process. It forks for the `jobs`, which boot a sandbox or start a command in
one, and for a few workers that run `errands`, such as moving files. All that they import is the standard library's
or as light as `linux` and `trees`.
"""
