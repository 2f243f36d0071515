"""Gives a task a simulated user, in REALCLI's five stages."""
