"""Where agents run: one Protocol, and the `docker` and `native` back ends."""
